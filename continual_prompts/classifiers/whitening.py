"""The covariance that all classes share, and how much each part of a feature counts in it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .moments import Moments, Parts, pooled_scatter

LEAST_SHRINKAGE = 0.15  # of the pooled covariance towards a diagonal one; fewer images get more
USUAL_SEPARATIONS = (1.0, 0.7, 0.2)  # of a feature's parts, against the first's
USUAL_IMAGES = 20  # the usual separations count for as much as those that so many images show
LEAST_SEPARATION = 0.01


class Whitening(NamedTuple):
    matrix: Tensor  # [size, size], upper triangular: makes the shrunk, pooled covariance the identity
    spread: float  # an image's mean squared residual after it
    image_weight: float  # of one residual's outer product, in that covariance


def whitening_of(terms: Sequence[Moments], parts: Parts = ()) -> Whitening:
    covariance, freedom = pooled_scatter(terms)
    size = len(covariance)
    target = _shrinkage_target(terms, covariance.diagonal(), freedom, parts or (size,))
    shrinkage = LEAST_SHRINKAGE + (1 - LEAST_SHRINKAGE) * size / (size + 2 * freedom)
    image_weight = (1 - shrinkage) / max(1, freedom)
    covariance.mul_(image_weight).diagonal().add_(shrinkage * target)
    factor = torch.linalg.cholesky(covariance).float()
    matrix = torch.linalg.solve_triangular(factor, torch.eye(size), upper=False).T.contiguous()
    # The shrunk covariance becomes the identity, so what the target does not add to its trace is the images'.
    target_trace = float(target @ matrix.square().sum(dim=1).double())
    spread = (size - shrinkage * target_trace) / (1 - shrinkage) if freedom else 0.0
    return Whitening(matrix, max(0.0, spread), image_weight)


def _shrinkage_target(terms: Sequence[Moments], scatter: Tensor, freedom: int, parts: Parts) -> Tensor:
    """A variance for each dimension, given the diagonal of the `scatter`. With one part, all get the mean variance.

    A part counts for less the larger they are. So they are large where its classes lie close for their spread.
    """

    def by_part(values: Tensor) -> Tensor:
        return torch.stack([part.sum() for part in values.double().split(list(parts))])

    counts = torch.cat([term.counts for term in terms])
    means = torch.cat([term.means for term in terms])[counts > 0]
    squares = by_part((means - means.mean(dim=0)).square().sum(dim=0))
    # Classes of one image have no variance. So half the variance of the means counts as one more image.
    within = ((by_part(scatter) + squares / max(1, len(means)) / 2) / (freedom + 1)).clamp(min=1e-8 * len(scatter))
    between = squares / max(1, len(means) - 1) - within * (1 / counts[counts > 0]).sum() / max(1, len(means))
    measured = (between / within).clamp(min=LEAST_SEPARATION)
    trust = freedom / (freedom + USUAL_IMAGES)
    separations = measured**trust * torch.tensor(USUAL_SEPARATIONS[: len(parts)]) ** (1 - trust)
    return (within / separations * separations.sum() / len(scatter)).repeat_interleave(torch.tensor(parts))
