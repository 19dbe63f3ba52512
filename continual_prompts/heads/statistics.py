"""Sums over labelled features, which add up to the same whichever way the features are split into tasks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass
class ClassStatistics:
    counts: Tensor  # [classes]; all are float64, on the CPU
    sums: Tensor  # [classes, size]
    gram: Tensor  # [size, size]: the sum of every feature's outer product

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], name: str, classes: int, size: int) -> Self:
        """A copy of what `tensors` holds under `name`, if anything, with room for `classes`."""
        shapes = ((classes,), (classes, size), (size, size))
        statistics = cls(*(torch.zeros(shape, dtype=torch.float64) for shape in shapes))
        if f"{name}/counts" in tensors:
            known = len(tensors[f"{name}/counts"])
            statistics.counts[:known], statistics.sums[:known] = tensors[f"{name}/counts"], tensors[f"{name}/sums"]
            for row, values in enumerate(tensors[f"{name}/gram"].split(list(range(size, 0, -1)))):
                statistics.gram[row, row:] = statistics.gram[row:, row] = values
        return statistics

    def tensors(self, name: str) -> dict[str, Tensor]:
        half = torch.cat([values[row:] for row, values in enumerate(self.gram)])  # it is symmetric
        parts = {"counts": self.counts, "sums": self.sums, "gram": half}
        return {f"{name}/{part}": tensor for part, tensor in parts.items()}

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
        kept = sum_by_class(torch.column_stack([self.counts, self.sums]), destinations, int(destinations.max()) + 1)
        counts, sums = self.counts[destinations < 0], self.sums[destinations < 0]
        return replace(self, counts=kept[:, 0], sums=kept[:, 1:], gram=self.gram - sums.T / counts @ sums)

    @property
    def variance(self) -> float:
        """The features' mean squared distance from their overall mean."""
        count, total = self.counts.sum().clamp(min=1), self.sums.sum(dim=0)
        return float(self.gram.trace() / count - (total / count).square().sum())


def sum_by_class(rows: Tensor, class_ids: Tensor, classes: int) -> Tensor:
    """[classes, size]. Rows of the class -1 are left out."""
    return rows.new_zeros(1 + classes, rows.shape[1]).index_add(0, 1 + class_ids, rows)[1:]


def class_means(features: Tensor, labels: Tensor, class_ids: Tensor) -> Tensor:
    """[len(class_ids), size], summed in float64."""
    return torch.stack([features[labels == class_id].double().mean(dim=0) for class_id in class_ids]).float()


def cosines(features: Tensor, directions: Tensor) -> Tensor:
    """[images, directions], in float32 also under autocast."""
    with torch.autocast(features.device.type, enabled=False):
        return F.normalize(features, dim=-1) @ F.normalize(directions, dim=-1).T
