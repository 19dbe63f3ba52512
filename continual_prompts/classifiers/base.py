"""What a classifier is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..utils.lazy import Lazy
from ..utils.tensors import Tensors
from .moments import Drift, Moments


class TaskFeatures(NamedTuple):
    """What a classifier learns of one task. All of it is on the CPU."""

    features: Tensor  # [images, size]
    labels: Tensor  # [images], among all the model's classes
    class_ids: Tensor  # the task's classes; new ones take the next free ids
    drift: Drift | None = None  # how the task has moved the features of earlier ones

    def where(self, keep: Tensor) -> Self:
        return self._replace(features=self.features[keep], labels=self.labels[keep])


class ClassifierTensors(NamedTuple):
    """A classifier as it is saved."""

    predicting: Tensors
    learning: Lazy[Tensors]  # only further learning needs them
    by_task: Sequence[Lazy[Tensors]] = ()  # likewise; empty, or one for each task

    def mapped(self, change: Callable[[Tensors], Tensors]) -> Self:
        return type(self)(change(self.predicting), self.learning.map(change), [one.map(change) for one in self.by_task])


class Classifier(ABC):
    """Chooses among the classes of all tasks. It never changes: learning and editing return a new one.

    Attributes:
        usual_scale: Of its scores, until there is evidence for another.
        caution: How far its mean top score may stay under its held-out accuracy, to keep the usual scale.
        trusts_first_prompt: Whether a model of one task encodes every image under that task's prompt.
        is_editable: Whether images and tasks can be put in and taken out one by one.
        takes_names: Whether classes that are known by their names alone can join it.
    """

    usual_scale: ClassVar[float]
    caution: ClassVar[float] = 0.0
    trusts_first_prompt: ClassVar[bool] = False
    is_editable: ClassVar[bool] = False
    takes_names: ClassVar[bool] = False

    @abstractmethod
    def judge(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The scores [images, classes], and how far each image lies from all classes, which a softmax cannot tell."""

    @abstractmethod
    def logits(self, scores: Tensor, scale: Tensor) -> Tensor:
        """The logits for `scores`. A larger `scale`, one for all or [images, 1], makes their softmax surer."""

    @abstractmethod
    def counts(self) -> Tensor:
        """The number of images of each class."""

    def moments(self) -> Moments | None:
        """Of all that it has learned, in today's features, if it keeps them."""
        return None

    @abstractmethod
    def class_means(self) -> Tensor:
        """[classes, size], of the unit features."""

    @abstractmethod
    def own_scores(self) -> Tensor:
        """[classes]: the size of the scores of each one's images, which changes as other classes come and go."""

    def without_rivals(self, scores: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
        """The images' `scores` as they would be if each one's rival class were retired, at the same `own_scores`."""
        return scores.scatter(1, rivals.unsqueeze(1), -torch.inf)

    @abstractmethod
    def learn(self, task: TaskFeatures, held_out: Tensor) -> tuple[Self, Tensor]:
        """The classifier that also knows `task`, and the scores of its rows `held_out`, each as if it were left out."""

    @abstractmethod
    def prefers_prompt(self, plain: Tensor, prompted: Tensor, labels: Tensor, *, is_trusted: bool) -> bool:
        """From held-out scores without and with the first prompt, which `is_trusted` if it saw many images."""

    @abstractmethod
    def regrouped(self, destinations: Tensor) -> Self:
        """With class i moved to `destinations[i]`, or retired at -1."""

    @abstractmethod
    def ready(self, device: torch.device) -> Self:
        """A copy that predicts on `device`."""

    def compacted(self) -> Self:
        """A copy that only predicts, in the least memory."""
        return self

    @abstractmethod
    def tensors(self, name: str) -> ClassifierTensors:
        """Its state, in the group `name`."""

    @abstractmethod
    def restored(self, saved: ClassifierTensors, name: str, class_ids: Sequence[Tensor]) -> Self:
        """A classifier with these settings and the `saved` state. `class_ids` has each task's classes."""
