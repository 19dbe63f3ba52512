"""Heads that train on one task's classes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..classifiers.class_sums import class_means, cosines
from ..data.passes import TaskData
from ..state.task import Task
from ..utils.tensors import Tensors
from .base import Batch, Learner


class LinearHead(nn.Module):
    def __init__(self, classes: int, size: int) -> None:
        super().__init__()
        # From zero: on a small task, a random head does not recover.
        self.weight = nn.Parameter(torch.zeros(classes, size))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, features: Tensor) -> Tensor:
        return linear(features, self.weight, self.bias)


class CosineHead(nn.Module):
    """Starts at the class means, so that the very first gradients draw each class's features together."""

    SCALE = 16.0
    LENGTH = 5.0  # of the weights; longer ones turn more slowly under Adam

    def __init__(self, task: Task, data: TaskData, size: int) -> None:
        """It reads the base's own feature, which is the first `size` numbers of a query."""
        super().__init__()
        means = class_means(data.queries[:, :size], data.labels, task.class_ids)
        self.weight = nn.Parameter(self.LENGTH * F.normalize(means))

    def forward(self, features: Tensor) -> Tensor:
        return self.SCALE * cosines(features, self.weight)


class LoraLearner(Learner):
    """A throwaway head, through which methods that train nothing else train the LoRA."""

    def __init__(self, task: Task, data: TaskData, size: int) -> None:
        super().__init__()
        self.head = CosineHead(task, data, size)

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        logits = self.head(backbone.image(batch.pixel_values, patch_dropout=0.5 if self.training else 0.0))
        return logits, batch.losses(logits)


def linear(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In float32, also under autocast."""
    with torch.autocast(features.device.type, enabled=False):
        return F.linear(features, weight, bias)
