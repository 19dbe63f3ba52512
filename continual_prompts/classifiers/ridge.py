"""Ridge regression onto one-hot labels, solved from class statistics alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.lazy import Lazy
from ..utils.tensors import Tensors, from_group, into_group
from .base import Classifier, ClassifierTensors, TaskFeatures
from .class_sums import ClassSums

PENALTY = 0.3  # times the features' variance
USUAL_SCALE = 12.0  # typical for tens of classes
CHUNK_IMAGES = 256  # are widened at a time


def random_signs(inputs: int, outputs: int) -> Tensor:
    """A fixed random projection. Signs serve as well as Gaussian entries, and take one byte each."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (inputs, outputs), generator=generator, dtype=torch.int8) * 2 - 1


class Ridge:
    def __init__(self, statistics: ClassSums, penalty: float, *, uniform_priors: bool) -> None:
        regularised = statistics.gram.clone()
        regularised.diagonal().add_(penalty)
        self._factor = torch.linalg.cholesky(regularised)
        self._solution = torch.cholesky_solve(statistics.sums.T, self._factor).T  # [classes, size]
        self._counts = statistics.counts
        self._uniform_priors = uniform_priors

    @property
    def weights(self) -> Tensor:
        """Float32 [classes, size]."""
        return (self._solution * _balance(self._counts, self._counts, self._uniform_priors).unsqueeze(1)).float()

    def held_out_scores(self, features: Tensor, labels: Tensor) -> Tensor:
        """For images that are in the statistics: the scores [images, classes] that each would get were it left out."""
        features = features.double()
        targets = F.one_hot(labels, len(self._counts))
        leverage = torch.linalg.solve_triangular(self._factor, features.T, upper=False).square().sum(dim=0)
        scores = targets - (targets - features @ self._solution.T) / (1 - leverage.unsqueeze(1))
        return (scores * _balance(self._counts - targets, self._counts, self._uniform_priors)).float()


def _balance(counts: Tensor, all_counts: Tensor, uniform_priors: bool) -> Tensor:
    # A class's scores grow with its size. Dividing by the size itself would also blow up a rare class's noise;
    # the root leaves every class equally noisy, and was the most accurate on long tails.
    return (all_counts.mean() / counts.clamp(min=1)).sqrt() if uniform_priors else torch.ones_like(counts)


@dataclass(frozen=True)
class RidgeClassifier(Classifier):
    """`classifier="statistics"`: ridge regression on the unit feature and many random features of it."""

    usual_scale = USUAL_SCALE

    projection: Tensor  # [feature size, random features]
    uniform_priors: bool
    weights: Tensor = field(default_factory=lambda: torch.empty(0))  # [classes, feature size + random features]
    sums: Lazy[Tensors] = field(default_factory=lambda: Lazy(dict))  # of a `ClassSums`

    def judge(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The distance is the squared one from the nearest one-hot label, to which a class's own images are fitted."""
        scores = self._widen(features) @ self.weights.T
        return scores, scores.square().sum(dim=1) - 2 * scores.amax(dim=1) + 1

    def logits(self, scores: Tensor, scale: Tensor) -> Tensor:
        return scale * scores

    def counts(self) -> Tensor:
        return self.sums.get().get("counts", torch.empty(0))

    def class_means(self) -> Tensor:
        return (self.sums.get()["sums"][:, : len(self.projection)] / self.counts().unsqueeze(1)).float()

    def own_scores(self) -> Tensor:
        class_sums = self.sums.get()
        centred = self.weights - self.weights.mean(dim=0)  # softmax ignores what all classes share
        return ((centred * class_sums["sums"]).sum(dim=1) / class_sums["counts"]).float()

    def without_rivals(self, scores: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
        """When a class's mean leaves the Gram matrix, the others share its score, by Sherman and Morrison."""
        sums = self.sums.get()
        counts = sums["counts"]
        own, rival = (((sums["sums"][ids] / counts[ids, None]).float() @ self.weights.T) for ids in (labels, rivals))
        column = rivals.unsqueeze(1)
        balance = _balance(counts, counts, self.uniform_priors)[column].float()
        shares = rival / (balance - rival.gather(1, column))
        scores, own = (one + shares * one.gather(1, column) for one in (scores, own))
        others = (own.sum(dim=1, keepdim=True) - own.gather(1, column)) / (len(counts) - 1)
        growth = (own.gather(1, labels.unsqueeze(1)) - others) / self.own_scores()[labels, None]
        return super().without_rivals(scores / growth.clamp(min=1e-3), labels, rivals)

    def learn(self, task: TaskFeatures, held_out: Tensor) -> tuple[Self, Tensor]:
        sums = self._sums(classes=max(len(self.weights), int(task.class_ids.max()) + 1))
        for features, labels in zip(task.features.split(CHUNK_IMAGES), task.labels.split(CHUNK_IMAGES), strict=True):
            sums.add(self._widen(features), labels)
        ridge = self._solve(sums)
        scores = ridge.held_out_scores(self._widen(task.features[held_out]), task.labels[held_out])
        return replace(self, weights=ridge.weights, sums=Lazy.of(sums.tensors())), scores

    def prefers_prompt(self, plain: Tensor, prompted: Tensor, labels: Tensor, *, is_trusted: bool) -> bool:
        targets = F.one_hot(labels, plain.shape[1])
        return bool((prompted - targets).square().sum() < (plain - targets).square().sum())

    def regrouped(self, destinations: Tensor) -> Self:
        """A merged class is exactly as if its images had always had one name."""
        sums = self._sums(len(destinations)).regrouped(destinations)
        return replace(self, weights=self._solve(sums).weights, sums=Lazy.of(sums.tensors()))

    def ready(self, device: torch.device) -> Self:
        return replace(self, projection=self.projection.to(device), weights=self.weights.to(device))

    def tensors(self, name: str) -> ClassifierTensors:
        predicting = {"projection": self.projection, f"{name}/weights": self.weights}
        return ClassifierTensors(predicting, self.sums.map(lambda sums: into_group(name, sums)))

    def restored(self, saved: ClassifierTensors, name: str, class_ids: Sequence[Tensor]) -> Self:
        if saved.predicting["projection"].shape != self.projection.shape:
            raise ValueError(f"projection_size must be {saved.predicting['projection'].shape[1]}, as it was saved.")
        return replace(
            self,
            projection=saved.predicting["projection"],
            weights=saved.predicting[f"{name}/weights"],
            sums=saved.learning.map(lambda tensors: from_group(name, tensors)),
        )

    def _widen(self, features: Tensor) -> Tensor:
        """The unit feature beside |x·w| for random w. That spans relu(x·w) and relu(-x·w), at half their size."""
        unit = F.normalize(features, dim=-1)
        random = (unit @ self.projection.to(unit)).abs() / max(1, self.projection.shape[1]) ** 0.5
        return torch.cat([unit, random], dim=1)

    def _sums(self, classes: int) -> ClassSums:
        return ClassSums.restore(self.sums.get(), classes, size=sum(self.projection.shape))

    def _solve(self, sums: ClassSums) -> Ridge:
        penalty = PENALTY * max(sums.variance, 1e-6)  # one image alone has no variance
        return Ridge(sums, penalty, uniform_priors=self.uniform_priors)
