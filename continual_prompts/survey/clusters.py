"""Clusters of images that look like one class each, whose number is found and not given."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor

DIMENSIONS = 48
NEIGHBOURS = 4
WARD_HEIGHT = 1.8  # between unit vectors. Lower ones part a class of a dozen images, and higher ones join two.
ROUNDS = 4
STRETCH = 1.5  # of the known classes' directions, in those rounds
ANCHOR_IMAGES = 10  # a known class's mean counts as at most so many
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
    span = _span(class_means)

    def weighted(rows: Tensor) -> Tensor:
        return F.normalize(_stretched(rows, span, 2))

    sampled = weighted(features[sample])
    centre = sampled.mean(dim=0)
    _, values, directions = torch.linalg.svd(sampled - centre, full_matrices=False)
    projection = directions[:DIMENSIONS].T * values[:DIMENSIONS].clamp(min=1e-3) ** -0.25
    return torch.cat([F.normalize((weighted(rows) - centre) @ projection) for rows in features.split(CHUNK_ROWS)])


def ward_ids(points: Tensor) -> Tensor:
    """Ward's clusters, after a step of mean shift."""
    similarity, neighbours = (points @ points.T).topk(min(1 + NEIGHBOURS, len(points)))
    pull = (points[neighbours] * (similarity > 0).unsqueeze(2))[:, 1:].sum(dim=1) / NEIGHBOURS
    return _cut(torch.pdist(F.normalize(points + pull)).numpy(), "ward", WARD_HEIGHT)


def refined_ids(features: Tensor, sample: Tensor, ids: Tensor, class_means: Tensor, counts: Tensor) -> Tensor:
    """Every image's cluster, after some rounds of spherical k-means from the `sample`'s `ids`.

    Each known class adds a cluster that holds its mean. It draws its own images out of one that a look-alike shares.
    """
    span = _span(class_means)
    # Halfway from the known classes' centre to the heap's, since a lone class of either has no direction from its own.
    origin = features[sample].float().mean(dim=0) / 2

    def placed(rows: Tensor) -> Tensor:
        return _stretched(rows - origin, span, STRETCH)

    sampled = placed(features[sample])
    weights = counts.clamp(max=ANCHOR_IMAGES).unsqueeze(1) / sampled.norm(dim=1).mean().clamp(min=1e-9)
    anchors = F.pad(weights * placed(class_means), (0, 0, 0, int(ids.max()) + 1))
    points = F.normalize(sampled)
    ids = len(class_means) + ids
    for _ in range(ROUNDS):
        sums = anchors.index_add(0, ids, points)
        products = points @ sums.T
        is_own = F.one_hot(ids, len(sums))
        # An image is left out of its own cluster, or in so many dimensions it would always stay.
        lengths = (sums.square().sum(dim=1) - is_own * (2 * products - 1)).clamp(min=1e-4).sqrt()
        ids = ((products - is_own) / lengths).argmax(dim=1)
    centres = F.normalize(anchors.index_add(0, ids, points))
    nearest = [(placed(rows) @ centres.T).argmax(dim=1) for rows in features.split(CHUNK_ROWS)]
    return torch.cat(nearest).index_copy(0, sample, ids)


def _span(class_means: Tensor) -> Tensor:
    """The directions that tell the known classes apart."""
    return torch.linalg.svd(class_means, full_matrices=False).Vh[:-1]  # centred means span one fewer


def _stretched(rows: Tensor, span: Tensor, factor: float) -> Tensor:
    return rows.float() + (factor - 1) * rows.float() @ span.T @ span


def _cut(distances: np.ndarray, method: str, height: float) -> Tensor:
    """Each item's cluster, from SciPy's condensed `distances`."""
    if not len(distances):
        return torch.zeros(1, dtype=torch.long)
    return torch.from_numpy(fcluster(linkage(distances, method), height, "distance")).long() - 1
