"""Which clusters are new classes, and which are known ones that look different now.

One image seldom shows that it is new. A dozen that all lie to one side of a class do.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .clusters import Clusters

LEAST_GROUP = 3  # scenes
LEAST_DRIFTED = 5  # scenes now, and images that were learned

# A novelty is the squared distance from a cluster to the nearest class, in units of the classes' spacing.
SUSPECT = 0.2
CHANCE = 2.0  # n images that were clustered for their likeness show a novelty of about this over n
CROWD = 0.25  # of the heap. With so much in suspect clusters, new classes are common, and less evidence will do.
NEW_IN_A_CROWD = 0.05
NEW_MATCH_IN_A_CROWD = 0.35  # for the cluster that fits a class best
NEW_ALONE = 0.3
NEW_ALONE_OVER_USUAL = 3.5  # times the novelty of the clusters that fit their classes best
DRIFTED = 0.45
RECOGNISABLE = 0.8  # the cosine of a drifted cluster to its class, once the heap's common shift is taken off
SHRINKING = (0.3, 1.2)  # unseen images lie nearer to the centre, so a class's mean may be scaled so much to fit


class Verdicts(NamedTuple):
    """An entry for each cluster."""

    class_ids: Tensor  # of the nearest class
    novelty: Tensor
    is_new: Tensor
    has_drifted: Tensor


class _Fit(NamedTuple):
    class_ids: Tensor
    distances: Tensor  # squared
    cosines: Tensor
    is_match: Tensor  # whether no other cluster fits its class better


def verdicts(clusters: Clusters, class_means: Tensor, counts: Tensor, spacing: float) -> Verdicts:
    """`class_means` are whitened as the clusters are, and each is of so many images."""
    sizes = clusters.sizes
    if not len(counts):
        return Verdicts(-torch.ones_like(sizes), clusters.lengths / spacing, sizes >= LEAST_GROUP, sizes < 0)
    noise = clusters.spread / counts
    fit = _fit(clusters.means, clusters.lengths, class_means, noise)
    has_drifted = torch.zeros_like(fit.is_match)

    # A new camera moves all classes alike. If the classes can be recognised once that is taken off, it is.
    shift = (clusters.means - class_means[fit.class_ids])[fit.is_match].mean(dim=0)
    lengths = clusters.lengths - 2 * clusters.means @ shift + shift @ shift
    unshifted = _fit(clusters.means - shift, lengths, class_means, noise)
    is_recognised = unshifted.is_match & (unshifted.cosines >= RECOGNISABLE)
    if is_recognised.sum() >= max(LEAST_GROUP, int(unshifted.is_match.sum()) / 2):
        is_measured = torch.minimum(sizes, counts[unshifted.class_ids]) >= LEAST_DRIFTED
        has_drifted = is_recognised & is_measured & (fit.distances >= DRIFTED * spacing + 2 * noise[fit.class_ids])
        fit = unshifted if has_drifted.sum() >= is_recognised.sum() / 4 else fit

    novelty = fit.distances / spacing
    usual = float(novelty[fit.is_match].median())
    excess = novelty - CHANCE / sizes
    suspects = (excess > SUSPECT) & ~fit.is_match & ~has_drifted
    if sizes[suspects].sum() >= CROWD * sizes.sum() or usual > NEW_MATCH_IN_A_CROWD:
        least = torch.where(fit.is_match, NEW_MATCH_IN_A_CROWD, NEW_IN_A_CROWD)
    else:
        least = torch.tensor(max(NEW_ALONE, NEW_ALONE_OVER_USUAL * usual))
    is_new = (excess > least) & ~has_drifted & (sizes >= LEAST_GROUP)
    return Verdicts(unshifted.class_ids.where(has_drifted, fit.class_ids), novelty, is_new, has_drifted)


def _fit(means: Tensor, lengths: Tensor, class_means: Tensor, noise: Tensor) -> _Fit:
    """Of clusters to classes, whose means are off by the squared distance `noise`."""
    measured = class_means.square().sum(dim=1)
    class_lengths = (measured - noise).maximum(measured / 4).clamp(min=1e-9)
    products = means @ class_means.T  # [clusters, classes]
    scales = (products / class_lengths).clamp(*SHRINKING)
    distances = lengths.unsqueeze(1) - 2 * scales * products + scales.square() * class_lengths
    cosines = products / (lengths.clamp(min=1e-9).unsqueeze(1) * class_lengths).sqrt()
    nearest, class_ids = distances.min(dim=1)
    rows = torch.arange(len(means))
    is_match = cosines.where(F.one_hot(class_ids, len(noise)).bool(), -torch.inf).argmax(dim=0)[class_ids] == rows
    return _Fit(class_ids, nearest.clamp(min=0), cosines[rows, class_ids], is_match)
