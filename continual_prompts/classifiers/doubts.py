"""How well each of a task's images fits its label, as the other images tell."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .moments import Moments, Parts
from .whitening import whitening_of

CHUNK_IMAGES = 1024


class Doubts(NamedTuple):
    margins: Tensor  # [images]: the log of the squared distance to its class, over that to the nearest other
    rivals: Tensor  # [images]: that other class


def doubts(features: Tensor, labels: Tensor, earlier: Moments | None, is_trusted: Tensor, parts: Parts = ()) -> Doubts:
    """Each image is judged without itself, by the `earlier` classes and the task's trusted images.

    An image whose class has no other such image, or no rival, gets a margin of minus infinity.
    """
    features = F.normalize(features)
    classes = max(int(labels.max()) + 1, 0 if earlier is None else len(earlier.counts))
    terms = [Moments.of(features[is_trusted], labels[is_trusted], classes), *([earlier] if earlier else [])]
    moments = Moments.sum([(term, torch.arange(len(term.counts))) for term in terms])
    whitening, _, weight = whitening_of([moments], parts)
    means = moments.means @ whitening
    chunks = []
    for rows in torch.arange(len(labels)).split(CHUNK_IMAGES):
        own = F.one_hot(labels[rows], classes).bool()
        is_counted = own & is_trusted[rows, None]
        counts = moments.counts - is_counted.long()  # [images, classes], without the image
        whitened = features[rows] @ whitening
        distances = torch.cdist(whitened, means).square()

        # By Sherman and Morrison, taking an image out of the covariance lengthens all that lies along its residual.
        residuals = (whitened - means[labels[rows]]) * is_trusted[rows, None]
        stretch = moments.counts / counts.clamp(min=1)  # its class's mean moves away from it by this factor
        share = weight * stretch[own].unsqueeze(1)
        along = (residuals * whitened).sum(dim=1, keepdim=True) - residuals @ means.T
        leverage = (share * residuals.square().sum(dim=1, keepdim=True)).clamp(max=0.999)
        distances = (distances + share * along.square() / (1 - leverage)) * stretch.square()

        distances = distances / (1 + 1 / counts.clamp(min=1))  # a mean of few images is itself off
        distances = distances.clamp(min=1e-9).where(counts > 0, torch.inf)
        nearest, rivals = distances.masked_fill(own, torch.inf).min(dim=1)
        margins = (distances[own] / nearest).log()
        chunks.append((margins.where(margins.isfinite(), -torch.inf), rivals))
    return Doubts(*map(torch.cat, zip(*chunks, strict=True)))
