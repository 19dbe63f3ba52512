"""Sums over labelled features, which add up to the same whichever way the features are split into tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.tensors import Tensors


@dataclass
class ClassSums:
    counts: Tensor  # [classes]; all are float64, on the CPU
    sums: Tensor  # [classes, size]
    gram: Tensor  # [size, size]: the sum of every feature's outer product

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], classes: int, size: int) -> Self:
        """A copy of what `tensors` holds, if anything, with room for `classes`."""
        counts = torch.zeros(classes, dtype=torch.float64)
        sums = torch.zeros(classes, size, dtype=torch.float64)
        if not tensors:
            return cls(counts, sums, torch.zeros(size, size, dtype=torch.float64))
        known = len(tensors["counts"])
        counts[:known] = tensors["counts"]
        sums[:known] = tensors["sums"]
        return cls(counts, sums, from_triangle(tensors["gram"], size))

    def tensors(self) -> Tensors:
        return {"counts": self.counts, "sums": self.sums, "gram": to_triangle(self.gram)}

    def add(self, features: Tensor, labels: Tensor) -> None:
        features = features.double()
        self.counts += torch.bincount(labels, minlength=len(self.counts))
        self.sums.index_add_(0, labels, features)
        self.gram.addmm_(features.T, features)

    def regrouped(self, destinations: Tensor) -> Self:
        """With class i moved to `destinations[i]`, or retired at -1.

        A retired class's mean leaves `gram`, or its images would count against the class if it were taught again.
        Their scatter about that mean cannot be told from the others', and stays.
        """
        classes = int(destinations.max()) + 1
        retired_sums = self.sums[destinations < 0]
        retired_counts = self.counts[destinations < 0].clamp(min=1)
        return replace(
            self,
            counts=sum_by_class(self.counts, destinations, classes),
            sums=sum_by_class(self.sums, destinations, classes),
            gram=self.gram - retired_sums.T / retired_counts @ retired_sums,
        )

    @property
    def variance(self) -> float:
        """The features' mean squared distance from their overall mean."""
        count = self.counts.sum().clamp(min=1)
        mean = self.sums.sum(dim=0) / count
        return float(self.gram.trace() / count - mean.square().sum())


def to_triangle(symmetric: Tensor) -> Tensor:
    """The upper half of a symmetric matrix, row after row."""
    return torch.from_numpy(symmetric.numpy()[_upper_half(len(symmetric))])


def from_triangle(triangle: Tensor, size: int) -> Tensor:
    symmetric = triangle.new_empty(size, size)
    upper = _upper_half(size)
    symmetric.numpy()[upper] = triangle.numpy()
    symmetric.numpy().T[upper] = triangle.numpy()
    return symmetric


def _upper_half(size: int) -> np.ndarray:
    """A mask for NumPy, since torch would first turn it into indices that are larger than the matrix."""
    return ~np.tri(size, k=-1, dtype=bool)


def sum_by_class(rows: Tensor, class_ids: Tensor, classes: int) -> Tensor:
    """[classes, ...]. Rows of the class -1 are left out."""
    return rows.new_zeros(1 + classes, *rows.shape[1:]).index_add_(0, 1 + class_ids, rows)[1:]


def class_means(features: Tensor, labels: Tensor, class_ids: Tensor) -> Tensor:
    """[len(class_ids), size], summed in float64. A class without images gets zeros."""
    counts = labels.bincount(minlength=int(class_ids.max()) + 1)
    sums = sum_by_class(features.double(), labels, len(counts))
    return (sums[class_ids] / counts[class_ids].clamp(min=1).unsqueeze(1)).float()


def cosines(features: Tensor, directions: Tensor) -> Tensor:
    """[images, directions], in float32 also under autocast."""
    with torch.autocast(features.device.type, enabled=False):
        return F.normalize(features, dim=-1) @ F.normalize(directions, dim=-1).T
