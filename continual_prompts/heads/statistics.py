"""Sums over labelled features, which add up to the same whichever way the features are split into tasks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class ClassStatistics:
    counts: Tensor  # [classes]; all three are float64, on the CPU
    sums: Tensor  # [classes, size]
    gram: Tensor  # [size, size]: the sum of every feature's outer product

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], name: str, classes: int, size: int) -> Self:
        """A copy of what `tensors` holds under `name`, if anything, with room for `classes`."""
        zeros = (torch.zeros(shape, dtype=torch.float64) for shape in ((classes,), (classes, size), (size, size)))
        statistics = cls(*zeros)
        if f"{name}/counts" in tensors:
            known = len(tensors[f"{name}/counts"])
            statistics.counts[:known], statistics.sums[:known] = tensors[f"{name}/counts"], tensors[f"{name}/sums"]
            for gram in (statistics.gram, statistics.gram.T):
                gram.masked_scatter_(_upper_triangle(size), tensors[f"{name}/gram"])
        return statistics

    def tensors(self, name: str) -> dict[str, Tensor]:
        half = self.gram.masked_select(_upper_triangle(len(self.gram)))  # it is symmetric
        return {f"{name}/counts": self.counts, f"{name}/sums": self.sums, f"{name}/gram": half}

    def add(self, features: Tensor, labels: Tensor) -> None:
        features = features.double()
        self.counts += torch.bincount(labels, minlength=len(self.counts))
        self.sums.index_add_(0, labels, features)
        self.gram.addmm_(features.T, features)

    @property
    def variance(self) -> float:
        """The features' mean squared distance from their overall mean."""
        total = self.counts.sum()
        return float(self.gram.trace() / total - (self.sums.sum(dim=0) / total).square().sum())


def class_means(features: Tensor, labels: Tensor, class_ids: Tensor) -> Tensor:
    """[len(class_ids), size], summed in float64."""
    return torch.stack([features[labels == class_id].double().mean(dim=0) for class_id in class_ids]).float()


def cosines(features: Tensor, directions: Tensor) -> Tensor:
    """[images, directions], in float32 also under autocast."""
    with torch.autocast(features.device.type, enabled=False):
        return F.normalize(features, dim=-1) @ F.normalize(directions, dim=-1).T


def _upper_triangle(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).triu()
