"""What the methods share that prompt the image encoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Generic, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.prompts import Prefix
from ..classifiers.class_sums import cosines
from ..data.passes import TaskData
from ..state.task import Task
from ..utils.settings import Index
from ..utils.tensors import Tensors
from .base import Config, Learner, Method, same_task
from .config import MethodConfig
from .probes import LinearHead, linear


@dataclass(kw_only=True)
class LayersConfig(MethodConfig):
    """Base of the configs of methods that prompt some layers."""

    usual_layers: ClassVar[Sequence[int]] = range(5)

    layers: tuple[Index, ...] | None = None

    def resolved(self, backbone: Backbone) -> Self:
        """With the given layers in order, or else the usual ones, as far as this base reaches."""
        last = backbone.image.depth - 1
        if self.layers is not None and (not self.layers or max(self.layers) > last):
            raise ValueError(f"layers must list at least one of 0 to {last} in this model, not {list(self.layers)}.")
        layers = sorted({min(layer, last) for layer in self.layers or self.usual_layers})
        return replace(super().resolved(backbone), layers=tuple(layers))


def token_count(backbone: Backbone, *, paper: int, safe: int) -> int:
    """For prompts that join the sequence. The papers' ViT bears many, but they drown DINOv2's own tokens."""
    return paper if backbone.identity.architecture == "ViTModel" else safe


class PromptLearner(Learner, Generic[Config]):
    """Trains prompts through a linear `head` for the task's own classes."""

    def __init__(self, method: "VisualPromptMethod[Config]", task: Task) -> None:
        super().__init__()
        self.config = method.config
        self.layers = method.layers
        self.width = method.backbone.image.width
        self.head = LinearHead(len(task.class_names), self.width)


class VisualPromptMethod(Method[Config]):
    """By default each task stores its learner's parameters, among them a linear `head` for its own classes.

    What later tasks train further is thus stored as each task left it. So an image's feature under a task never
    changes, on which the classifiers and the feature cache depend.
    """

    reads_queries = False
    prompts_images = True
    has_fixed_features = True
    feature_rows: ClassVar[tuple[str, ...]] = ("head/weight", "key")
    learns_one_class: ClassVar[bool] = False  # whether its own classifier can
    final_norm: ClassVar[bool] = True  # whether queries are taken after the final LayerNorm
    learner_class: Callable[..., Learner]  # is given the method and the task

    @property
    def layers(self) -> tuple[int, ...]:
        """Those of a `LayersConfig`."""
        return getattr(self.config, "layers", ())

    def encode_under(self, pixel_values: Tensor, tasks: Tensor) -> Tensor:
        """Each image's feature under the prompts that its entry in `tasks` left: by default, the prefixes `prompt`."""
        return self.backbone.image(pixel_values, prefixes_at(self.layers, self.stacked("prompt")[tasks]))

    def encode(self, pixel_values: Tensor, tasks: Tensor | None = None) -> Tensor:
        if tasks is None:  # a LoRA goes with the prompts
            with_patches = self.config.patch_features
            return self.backbone.plain_image(pixel_values, final_norm=self.final_norm, patch_features=with_patches)
        return self.encode_under(pixel_values, tasks)

    def check_task(self, task: Task) -> None:
        if self.config.uses_own_classifier and len(task.class_names) == 1 and not self.learns_one_class:
            raise ValueError(
                'With classifier="paper" only a task\'s own classes compete, so a task of one class teaches nothing. '
                'Add a class, or use classifier="gaussian".'
            )

    def begin_task(self, task: Task, data: TaskData) -> Learner | None:
        return self.learner_class(self, task)

    def classify(self, pixel_values: Tensor) -> Tensors:
        return {"logits": self.head_logits(self.encode(pixel_values, self.newest_task(pixel_values)))}

    def head_logits(self, features: Tensor) -> Tensor:
        return self.best_by_class(linear(features, self.stacked("head/weight"), self.stacked("head/bias")))

    def newest_task(self, pixel_values: Tensor) -> Tensor:
        return same_task(pixel_values, len(self.task_tensors) - 1)


class SelectingMethod(VisualPromptMethod[Config]):
    """A method whose own classifier first selects a prompt for each image: usually that of one task."""

    selects_tasks: ClassVar[bool] = True

    def affinity(self, pixel_values: Tensor) -> Tensor:
        """How well each image suits each prompt [images, prompts]: by default, its query's cosine to each `key`."""
        return cosines(self.encode(pixel_values), self.stacked("key"))

    def classify_by(self, pixel_values: Tensor, affinity: Tensor) -> Tensor:
        """Logits [images, all classes], with each image under what its row of `affinity` selects."""
        return self.head_logits(self.encode(pixel_values, affinity.argmax(dim=1)))

    def classify(self, pixel_values: Tensor) -> Tensors:
        return {"logits": self.classify_by(pixel_values, self.affinity(pixel_values))}  # per image, never by vote

    def vote(self, affinity: Tensor) -> Tensor:
        """The one affinity [prompts] that a whole batch shares when it votes. Only benchmarks ask for it."""
        return affinity.argmax(dim=1).bincount(minlength=affinity.shape[1]).float()


def prefixes_at(layers: Sequence[int], rows: Tensor) -> dict[int, Prefix]:
    """From [images, layers, rows, width], where the first half of the rows are keys."""
    return {layer: Prefix.halves(rows[:, place]) for place, layer in enumerate(layers)}


@torch.no_grad()
def query_of(backbone: Backbone, pixel_values: Tensor | None, *, final_norm: bool = True) -> Tensor:
    """A training step's query: the unit feature of its augmented images, without any prompt."""
    return F.normalize(backbone.plain_image(pixel_values, final_norm=final_norm))
