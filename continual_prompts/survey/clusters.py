"""Clusters of images that look like one class each, whose number is found and not given."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from ..classifiers.class_sums import sum_by_class

DIMENSIONS = 48
NEIGHBOURS = 4
WARD_HEIGHT = 1.8  # between unit vectors. Lower ones part a class of a dozen images, and higher ones join two.
CHUNK_ROWS = 4096


class Clusters(NamedTuple):
    """What is known of clusters of whitened features."""

    ids: Tensor  # [images]: each one's cluster
    sizes: Tensor  # [clusters]
    means: Tensor  # [clusters, size]
    lengths: Tensor  # [clusters]: each mean's squared length, less what its images' noise adds to that
    spread: float  # an image's squared distance from its cluster's true mean

    @classmethod
    def of(cls, features: Tensor, ids: Tensor) -> Self:
        _, ids, sizes = ids.unique(return_inverse=True, return_counts=True)
        sums = torch.zeros(len(sizes), features.shape[1])
        squares = torch.zeros(len(sizes))
        for rows, own in zip(features.split(CHUNK_ROWS), ids.split(CHUNK_ROWS), strict=True):
            sums.index_add_(0, own, rows.float())
            squares.index_add_(0, own, rows.float().square().sum(dim=1))
        means = sums / sizes.unsqueeze(1)
        scatters = (squares - sizes * means.square().sum(dim=1)).clamp(min=0)
        lengths = means.square().sum(dim=1) - scatters / (sizes * (sizes - 1)).clamp(min=1)
        return cls(ids, sizes, means, lengths, max(1e-9, float(scatters.sum()) / max(1, len(ids) - len(sizes))))

    def joined(self, features: Tensor, within: float) -> Self:
        """With those as one whose true means all lie `within` a squared distance. A large class falls into many."""
        distances = (self.lengths.unsqueeze(1) + self.lengths - 2 * self.means @ self.means.T).clamp(min=0)
        return self.of(features, _cut(squareform(distances, checks=False), "average", within)[self.ids])


def embedded(features: Tensor, sample: Tensor, class_means: Tensor) -> Tensor:
    """Unit vectors [images, DIMENSIONS] along the directions in which the `sample` of the features spreads most.

    The directions that tell the known classes apart count double, or pose and background would often decide.
    """
    span = torch.linalg.svd(class_means, full_matrices=False).Vh[:-1]  # centred means span one fewer

    def weighted(rows: Tensor) -> Tensor:
        return F.normalize(rows.float() + rows.float() @ span.T @ span)

    sampled = weighted(features[sample])
    centre = sampled.mean(dim=0)
    _, values, directions = torch.linalg.svd(sampled - centre, full_matrices=False)
    projection = directions[:DIMENSIONS].T * values[:DIMENSIONS].clamp(min=1e-3) ** -0.25
    return torch.cat([F.normalize((weighted(rows) - centre) @ projection) for rows in features.split(CHUNK_ROWS)])


def cluster_ids(points: Tensor, sample: Tensor) -> Tensor:
    """Ward's clusters of the `sample`, after a step of mean shift. The other points join the nearest."""
    sampled = points[sample]
    similarity, neighbours = (sampled @ sampled.T).topk(min(1 + NEIGHBOURS, len(sample)))
    pull = (sampled[neighbours] * (similarity > 0).unsqueeze(2))[:, 1:].sum(dim=1) / NEIGHBOURS
    own = _cut(torch.pdist(F.normalize(sampled + pull)).numpy(), "ward", WARD_HEIGHT)
    centres = F.normalize(sum_by_class(sampled, own, int(own.max()) + 1))
    nearest = torch.cat([(rows @ centres.T).argmax(dim=1) for rows in points.split(CHUNK_ROWS)])
    return nearest.index_copy(0, sample, own)


def _cut(distances: np.ndarray, method: str, height: float) -> Tensor:
    """Each item's cluster, from SciPy's condensed `distances`."""
    if not len(distances):
        return torch.zeros(1, dtype=torch.long)
    return torch.from_numpy(fcluster(linkage(distances, method), height, "distance")).long() - 1
