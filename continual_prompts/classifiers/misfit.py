"""Whether an image looks like one class, or like a blend of several, as one of an unknown class tends to.

The Mahalanobis distance hardly tells: most of it is pose and background, which vary as much in known classes.
"""

import torch
from torch import Tensor

PENALTY = 0.02  # of the ridge regression, in units of the classes' spacing
FLOOR = 0.1  # of a misfit, so that classes which lie far apart do not make every image an outlier
UNSEEN = 2.4  # the misfit of a class's unseen images, against what its Gaussian gives
MOST_WEIGHT = 0.9  # of the misfit in a distance
FEW_CLASSES = 10  # among so many it has half of that weight


def fitted_readout(means: Tensor, has_images: Tensor, spacing: Tensor) -> tuple[Tensor, Tensor]:
    """A ridge regression [classes, size] from centred, whitened means to one-hot labels, and its usual misfit."""
    known = means[has_images].double()
    classes, size = known.shape
    gram = known @ known.T if classes < size else known.T @ known  # the smaller gives the same result
    gram.diagonal().add_(PENALTY * spacing)
    rows = torch.linalg.solve(gram, known) if classes < size else torch.linalg.solve(gram, known.T).T
    unexplained = 1 - (1 + (rows * known).sum()) / max(1, classes)
    readout = torch.zeros_like(means).index_put((has_images,), rows.float())
    return readout, (UNSEEN * (FLOOR + rows.square().sum() + unexplained)).float()


def misfits(shares: Tensor, answers: Tensor, reach: Tensor, has_images: Tensor) -> Tensor:
    """How far the readout's `shares` [images, classes] are from one-hot labels of the `answers` [images, 1].

    `reach` is how far each image gets on the way from the centre of all classes to its answer's mean.
    """
    shares = shares + has_images / has_images.sum()
    squares = shares.square().sum(dim=1) - 2 * shares.gather(1, answers).squeeze(1) + 1
    return FLOOR + squares / reach.clamp(0.1, 1.0)


def misfit_weight(has_images: Tensor) -> Tensor:
    rivals = has_images.sum() - 1
    return MOST_WEIGHT * rivals / (rivals + FEW_CLASSES)
