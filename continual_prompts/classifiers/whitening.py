"""The covariance that all classes share, and how much each part of a feature counts in it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .moments import Moments, Parts, pooled_scatter

LEAST_SHRINKAGE = 0.15  # of the pooled covariance towards a diagonal one; fewer images get more
USUAL_SEPARATIONS = (1.0, 0.5, 0.5, 0.15)  # of a feature's parts, against the first's
USUAL_IMAGES = 20  # the usual separations count for as much as those that so many images show
LEAST_SEPARATION = 0.01
PATCH_DISCOUNT = 0.7  # the first part gains most from whitening, which the separations do not show


class Whitening(NamedTuple):
    matrix: Tensor  # [size, size], upper triangular: makes the shrunk, pooled covariance the identity
    spread: float  # an image's mean squared residual after it
    image_weight: float  # of one residual's outer product, in that covariance


def whitening_of(terms: Sequence[Moments], parts: Parts = ()) -> Whitening:
    covariance, freedom = pooled_scatter(terms)
    size = len(covariance)
    sizes = torch.tensor(parts or (size,))
    within, weights = _spreads_and_weights(terms, covariance.diagonal(), freedom, sizes)
    # A part counts for less the larger its variances are. With one part, they are all the mean variance.
    target = (within / weights * weights.sum() / size).repeat_interleave(sizes)
    counted_size = float((sizes * weights / weights.max()).sum())
    shrinkage = LEAST_SHRINKAGE + (1 - LEAST_SHRINKAGE) * counted_size / (counted_size + 2 * freedom)
    image_weight = (1 - shrinkage) / max(1, freedom)
    covariance.mul_(image_weight).diagonal().add_(shrinkage * target)
    factor = torch.linalg.cholesky(covariance).float()
    matrix = torch.linalg.solve_triangular(factor, torch.eye(size), upper=False).T.contiguous()
    # The shrunk covariance becomes the identity, so what the target does not add to its trace is the images'.
    target_trace = float(target @ matrix.square().sum(dim=1).double())
    spread = (size - shrinkage * target_trace) / (1 - shrinkage) if freedom else 0.0
    return Whitening(matrix, max(0.0, spread), image_weight)


def _spreads_and_weights(terms: Sequence[Moments], scatter: Tensor, freedom: int, sizes: Tensor) -> tuple[Tensor, ...]:
    """For each part, its images' squared distance from their class, and its classes' separation in units of that.

    `scatter` is the pooled one's diagonal.
    """

    def by_part(values: Tensor) -> Tensor:
        return torch.stack([part.sum() for part in values.double().split(sizes.tolist())])

    counts = torch.cat([term.counts for term in terms])
    means = torch.cat([term.means for term in terms])[counts > 0]
    squares = by_part((means - means.mean(dim=0)).square().sum(dim=0))
    # Classes of one image have no variance. So half the variance of the means counts as one more image.
    within = ((by_part(scatter) + squares / max(1, len(means)) / 2) / (freedom + 1)).clamp(min=1e-8 * len(scatter))
    between = squares / max(1, len(means) - 1) - within * (1 / counts[counts > 0]).sum() / max(1, len(means))
    measured = (between / within).clamp(min=LEAST_SEPARATION)
    measured[1:] *= PATCH_DISCOUNT
    trust = freedom / (freedom + USUAL_IMAGES) if len(means) > 1 else 0
    return within, measured**trust * torch.tensor(USUAL_SEPARATIONS[: len(sizes)]) ** (1 - trust)
