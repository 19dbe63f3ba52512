"""What a method is: a way to make a learner for a task, to keep its result, and to classify with all results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..data.passes import TaskData
from ..state.model_state import ModelState
from ..state.task import ClassIndex, Task, classes_of
from ..utils.lazy import Lazy
from ..utils.modules import TensorGroup, shallow_copy
from ..utils.tensors import Tensors, best_by_owner
from .config import MethodConfig, Recipe

Config = TypeVar("Config", bound=MethodConfig)
MethodType = TypeVar("MethodType", bound="Method[Any]")
Look = Literal["whole", "glance"]  # at an image: with all of its pixels, or shrunk to the config's glance_size


class Batch(NamedTuple):
    """The images of one forward pass in training.

    Attributes:
        pixel_values: [images, 3, size, size], or None if the learner needs only the queries.
        labels: Each image's place among the task's own classes, or None if only logits are wanted.
        queries: The images' features from before the task, where they stand in for the pixels.
        draws: A number in [0, 1) for each image, which does not depend on how a step is split.

    Example:
        ```python
        loss = F.cross_entropy(head(backbone.image(batch.pixel_values)), batch.labels)
        ```
    """

    pixel_values: Tensor | None
    labels: Tensor | None
    queries: Tensor | None = None
    draws: Tensor | None = None

    def features(self, backbone: Backbone) -> Tensor:
        """The images' unprompted features, for a method that does not prompt images."""
        return backbone.image(self.pixel_values) if self.queries is None else self.queries

    def losses(self, logits: Tensor, **further: Tensor) -> Tensors:
        """The cross-entropy of `logits` and any `further` losses, or none at all without labels."""
        return {} if self.labels is None else {"classification": F.cross_entropy(logits, self.labels), **further}


class Learner(nn.Module, ABC):
    """Holds everything that trains during one task, and exists only that long.

    Attributes:
        reads_pixels: Set it to False if unaugmented queries will do in place of the pixels.

    Example:
        ```python
        class HeadLearner(Learner):
            def __init__(self, width, classes):
                super().__init__()
                self.head = nn.Linear(width, classes)

            def forward(self, backbone, batch):
                logits = self.head(backbone.image(batch.pixel_values))
                return logits, batch.losses(logits)
        ```
    """

    reads_pixels: ClassVar[bool] = True

    @abstractmethod
    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        """One pass over a batch.

        Args:
            backbone: The frozen encoders.
            batch: The images, and their labels if losses are wanted.

        Returns:
            Logits over the task's classes, and named losses that are means over the batch, already weighted.
        """

    def set_progress(self, share: float) -> None:
        """Called before each step, with the share of the task's steps that is done."""

    def schedule(self, share: float) -> float:
        """How the learning rate changes during a task. By default it falls along a cosine.

        Args:
            share: Of the task's steps that are done, from 0 to 1.

        Returns:
            The rate, as a multiple of the recipe's.
        """
        return (1 + math.cos(math.pi * share)) / 2

    def relative_rate(self, parameter_name: str) -> float:
        """One parameter's learning rate, as a multiple of the others'."""
        return 1.0

    def tensors(self) -> Tensors:
        """What `Method.end_task` can keep of the learner.

        Returns:
            Every parameter, by its name with slashes for dots.
        """
        return {name.replace(".", "/"): parameter for name, parameter in self.named_parameters()}


class Method(nn.Module, ABC, Generic[Config]):
    """Base of all methods.

    An instance shows one state of the model. Learning and editing work on a copy, so predicting can go on meanwhile.

    Attributes:
        task_tensors: For each finished task, what `end_task` returned.
        shared: What predicting needs and later tasks change. Set it through `share`.
        open_task: The task that is being learned, if any.
        feature_rows: The names of the task's tensors whose rows may come close to an image's feature, such as
            prototypes. Each is [the task's classes, size] or [1, size]. A row is wiped when its images are taken out.
        config: The method's settings.
        backbone: The frozen encoders.

    Example:
        ```python
        @register_method("heads", HeadsConfig)
        class Heads(Method):
            def begin_task(self, task, data):
                return HeadLearner(self.backbone.image.feature_size, len(task.class_names))

            def classify(self, pixel_values):
                features = self.backbone.image(pixel_values)
                scores = F.linear(features, self.stacked("head/weight"), self.stacked("head/bias"))
                return {"logits": self.best_by_class(scores)}
        ```
    """

    shared: TensorGroup

    default_base: ClassVar[str] = "facebook/dinov2-small"
    feature_rows: ClassVar[tuple[str, ...]] = ()
    reads_text: ClassVar[bool] = False
    reads_queries: ClassVar[bool] = True  # whether `begin_task` and `end_task` use `data.queries`
    prompts_images: ClassVar[bool] = False  # whether `encode` depends on the task
    takes_patch_features: ClassVar[bool] = False  # whether `encode` and the learner allow for those, and for glances
    has_fixed_features: ClassVar[bool] = False  # whether later tasks leave `encode` as it was, so it can be cached
    is_combinable: ClassVar[bool] = False  # whether a mean of several models' prompts is all that joining them takes
    exports_to_onnx: ClassVar[bool] = False  # whether `classify` and `encode` can be traced for any batch size

    def __init__(self, config: Config, backbone: Backbone) -> None:
        super().__init__()
        self.config = config
        self.backbone = backbone
        self._show(ModelState(), None)

    @cached_property
    def memory(self) -> Tensors:
        """What only further learning needs. It stays on the CPU, and is read from the model's files when first used."""
        return dict(self.state.training.get())

    @property
    def tasks(self) -> list[Task]:
        """The finished tasks, and then the open one."""
        return [*self.state.tasks, self.open_task] if self.open_task else list(self.state.tasks)

    @property
    def class_names(self) -> list[str]:
        """The model's classes, with those of the open task."""
        return classes_of([*self.state.entries, self.open_task]) if self.open_task else list(self.state.class_names)

    @property
    def index(self) -> ClassIndex:
        """To which class and task each row of a `stacked` tensor belongs."""
        return ClassIndex(self.tasks, self.class_names, self.backbone.device)

    @property
    def feature_parts(self) -> tuple[int, ...]:
        """The sizes of the parts that `encode` returns side by side. The first is the base's own feature."""
        return self.parts_of("whole")

    @property
    def looks(self) -> tuple[Look, ...]:
        """Those that have a classifier."""
        return ("whole", "glance") if self.config.glance_size else ("whole",)

    @property
    def recipe(self) -> Recipe:
        """How the method trains, where the user does not say."""
        return Recipe(max_steps=2000)

    @property
    def step_cost(self) -> float:
        """Of an image in a training step, in forward passes. Forecasts use it."""
        return 2.0

    def parts_of(self, look: Look) -> tuple[int, ...]:
        """The `feature_parts` of one of the `looks`."""
        image = self.backbone.image
        size = self.config.glance_size if look == "glance" else self.config.image_size
        return image.feature_parts(size or 0) if self.config.patch_features else (image.feature_size,)

    def check_task(self, task: Task) -> None:
        """Raise a `ValueError` if a task cannot be learned.

        Args:
            task: None of its images has been encoded yet.
        """

    def begin_task(self, task: Task, data: TaskData) -> Learner | None:
        """Make what trains during a task.

        Args:
            task: It is already the last of `self.tasks`.
            data: Its images, labels and queries.

        Returns:
            The task's learner, or by default None, for a method that has nothing of its own to train.
        """
        return None

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        """Keep a task's result. This may also call `share`, and put new tensors into `memory`.

        Args:
            task: The one that ends.
            data: Its images, labels and queries.
            learner: From `begin_task`, now trained.

        Returns:
            The tensors to keep in this task's file, by name. By default, the learner's.
        """
        return {} if learner is None else learner.tensors()

    @abstractmethod
    def classify(self, pixel_values: Tensor) -> Tensors:
        """The method's own classifier, for `classifier="paper"`.

        Args:
            pixel_values: [images, 3, size, size], on the model's device.

        Returns:
            The "logits" [images, all classes], and those of any partial classifiers by name.
        """

    def encode(self, pixel_values: Tensor, tasks: Tensor | None = None) -> Tensor:
        """The features that the Gaussian and ridge classifiers read. A method with image prompts overrides it.

        Args:
            pixel_values: [images, 3, size, size], on the model's device.
            tasks: For each image, the index of the task whose prompt it gets. None for no prompt.

        Returns:
            [images, feature size].
        """
        return self.backbone.image(pixel_values, patch_features=self.config.patch_features)

    def damped(self, tensors: Tensors, share: float) -> Tensors:
        """With `adapt_every_task`, keep only a part of what a task changed. By default all of it is kept.

        Args:
            tensors: From `end_task`.
            share: From 0 to 1.

        Returns:
            Tensors that move the features only that share of the way.
        """
        return tensors

    def regroup(self, destinations: Tensor) -> None:
        """Follow classes that were merged or taken out.

        Only a method with a row for each class in `shared` or `memory` has anything to do.

        Args:
            destinations: Class i is now `destinations[i]`, or gone at -1. So is a class that has lost images, which
                only the Gaussian classifier allows.
        """

    def share(self, tensors: Mapping[str, Tensor]) -> None:
        """Put into `shared` what predicting needs and later tasks may replace.

        Args:
            tensors: By name. They replace those of the same names.
        """
        self.shared = TensorGroup({**self.shared.as_dict(), **tensors}, self.backbone.device)

    def stacked(self, name: str) -> Tensor:
        """One tensor of every finished task.

        Args:
            name: As `end_task` returned it.

        Returns:
            The tasks' tensors, joined along their first dimension.
        """
        if torch.compiler.is_exporting():  # a tracer's tensors must not be kept
            return torch.cat([tensors.get_buffer(name) for tensors in self.task_tensors])
        if (key := (name, self.backbone.device)) not in self._stacks:
            with torch.inference_mode(False):  # or training could not use them later
                self._stacks[key] = torch.cat([tensors.get_buffer(name) for tensors in self.task_tensors])
        return self._stacks[key]

    def inherited(self, name: str, first: Tensor) -> Tensor:
        """Where a tensor starts that every task trains further.

        Args:
            name: As `end_task` returned it.
            first: Its value for the first task.

        Returns:
            A copy of the previous task's tensor, on the CPU.
        """
        return self.task_tensors[-1].get_buffer(name).to("cpu", copy=True) if self.task_tensors else first

    def best_by_class(self, scores: Tensor) -> Tensor:
        """Give each class one score, though several tasks may have taught it.

        Args:
            scores: [images, every task's classes in turn].

        Returns:
            [images, classes], with each class's highest.
        """
        index = self.index
        return best_by_owner(scores, 1 + index.class_ids(), 1 + len(index.class_names))[:, 1:]  # less the retired

    def _show(self, state: ModelState, open_task: Task | None) -> None:
        device = self.backbone.device
        self.state = state
        self.open_task = open_task
        self.task_tensors = nn.ModuleList(TensorGroup(tensors, device) for tensors in state.task_tensors)
        self.shared = TensorGroup(state.shared, device)
        self._stacks: dict[tuple[str, torch.device], Tensor] = {}
        vars(self).pop("memory", None)


def showing(method: MethodType, state: ModelState, open_task: Task | None = None) -> MethodType:
    """A copy of `method` that shows `state`."""
    copy = shallow_copy(method)
    copy.backbone = method.backbone.with_frozen_loras(state.loras, compact=state.is_compact)
    copy._show(state, open_task)
    return copy


def written_state(method: Method[Any]) -> ModelState:
    """The state that `method` shows, with what it has since put into `shared` and `memory`."""
    shared = {name: tensor.cpu() for name, tensor in method.shared.as_dict().items()}
    return replace(method.state, shared=shared, training=Lazy.of(dict(method.memory)))


def same_task(pixel_values: Tensor, index: int) -> Tensor:
    """The `tasks` that put every image under one task's prompt."""
    return pixel_values.new_full(pixel_values.shape[:1], index, dtype=torch.long)


def encode_under(method: Method[Any], task: int | None, pixel_values: Tensor, look: Look = "whole") -> Tensor:
    """The images' features under one finished task's prompt, or under none."""
    pixel_values = method.backbone.image.shrunk(pixel_values) if look == "glance" else pixel_values
    return method.encode(pixel_values, None if task is None else same_task(pixel_values, task))
