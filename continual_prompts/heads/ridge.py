"""Ridge regression onto one-hot labels, solved from class statistics alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .statistics import ClassStatistics


def random_signs(inputs: int, outputs: int) -> Tensor:
    """A fixed random projection. Signs serve as well as Gaussian entries, and take one byte each."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (inputs, outputs), generator=generator, dtype=torch.int8) * 2 - 1


class Ridge:
    def __init__(self, statistics: ClassStatistics, penalty: float, *, uniform_priors: bool) -> None:
        regularised = statistics.gram.clone()
        regularised.diagonal().add_(penalty)
        self._factor = torch.linalg.cholesky(regularised)
        self._solution = torch.cholesky_solve(statistics.sums.T, self._factor).T  # [classes, size]
        self._counts, self._uniform_priors = statistics.counts, uniform_priors

    @property
    def weights(self) -> Tensor:
        """Float32 [classes, size]."""
        return (self._solution * self._balance(self._counts).unsqueeze(1)).float()

    def held_out_scores(self, features: Tensor, labels: Tensor) -> Tensor:
        """For images that are in the statistics: the scores [images, classes] that each would get were it left out."""
        features, targets = features.double(), F.one_hot(labels, len(self._counts))
        leverage = torch.linalg.solve_triangular(self._factor, features.T, upper=False).square().sum(dim=0)
        scores = targets - (targets - features @ self._solution.T) / (1 - leverage.unsqueeze(1))
        return (scores * self._balance(self._counts - targets)).float()

    def _balance(self, counts: Tensor) -> Tensor:
        # A class's scores grow with its size. Dividing by the size itself would also blow up a rare class's noise;
        # the root leaves every class equally noisy, and was the most accurate on long tails.
        return (self._counts.mean() / counts.clamp(min=1)).sqrt() if self._uniform_priors else torch.ones_like(counts)
