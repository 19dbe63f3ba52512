"""What only some methods can do. A method has an ability by having its function."""

from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from ..state.task import Task
from ..utils.tensors import Tensors


@runtime_checkable
class NamesClasses(Protocol):
    def name_classes(self, task: Task) -> Tensors:
        """The tensors to keep for a `task` of names alone. They include "text_features", as its other tasks' must."""


@runtime_checkable
class Reconsiders(Protocol):
    def reconsider(self, queries: Tensor, logits: Tensor) -> Tensor:
        """A second opinion on images of which the classifier is unsure."""


@runtime_checkable
class DescribesTasks(Protocol):
    def describe_task(self, task: Task) -> dict[str, Any]:
        """Facts about a finished task, for benchmark reports. They draw "gates" and "diversity"."""


@runtime_checkable
class HasFurtherScores(Protocol):
    def further_scores(self, pixel_values: Tensor, class_id: int) -> Tensors:
        """Scores [images] for one class that are worth explaining beside the model's logit, by title."""
