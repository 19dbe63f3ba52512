"""The scale that turns a classifier's scores into logits whose softmax is the chance of being right.

It is fitted to evidence: for each class, sums over its images, each scored as if it had been left out.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .base import Classifier
from .class_sums import sum_by_class

_SCALES = torch.logspace(0, 2.5, 128)
_LEAST_IMAGES = 10
_MEMORY = 1000  # images: older evidence fades, because it dates from when there were fewer classes
_CERTAINTY = 0.98  # without this cap, easy classes would give every image, even of an unknown class, a score of 1

# The evidence's columns: its images, and then sums that fade. The last has the top softmax score under each scale.
_IMAGES, _WEIGHT, _RIGHT, _OWN_SCORE = range(4)
_CONFIDENCE = slice(4, None)


def no_evidence() -> Tensor:
    return torch.zeros(0, _CONFIDENCE.start + len(_SCALES), dtype=torch.float64)


def add_evidence(evidence: Tensor, classifier: Classifier, scores: Tensor, labels: Tensor, growth: float = 0) -> Tensor:
    """With the held-out `scores` of a task's images. `evidence` has a row for each class that was known before it.

    `growth` is the task's images of known classes, over the images that those classes had.
    """
    classes = scores.shape[1]
    is_right = scores.argmax(dim=1) == labels
    is_sample = _is_fair_sample(is_right, labels < len(evidence), growth) & (classes > 1)
    ones = torch.ones(len(labels))
    confidence = [classifier.logits(scores, scale).softmax(dim=1).amax(dim=1) for scale in _SCALES.tolist()]
    rows = torch.stack([ones, ones, is_right.float(), classifier.own_scores()[labels], *confidence], dim=1)
    added = sum_by_class(rows[is_sample].double(), labels[is_sample], classes)
    added[: len(evidence)] += faded(evidence, math.exp(-int(is_sample.sum()) / _MEMORY))
    return added


def faded(evidence: Tensor, weight: float) -> Tensor:
    return torch.cat([evidence[:, :_WEIGHT], weight * evidence[:, _WEIGHT:]], dim=1)


def regrouped(evidence: Tensor, destinations: Tensor, classifier: Classifier) -> Tensor:
    """For `classifier`, in which class i has moved to `destinations[i]`. A retired class takes its evidence with it.

    What it leaves in the statistics may have shrunk the others' scores since their evidence was taken. A larger scale
    then does what a smaller one did.
    """
    own_scores = classifier.own_scores()
    evidence = sum_by_class(evidence, destinations, len(own_scores))
    then = float(evidence[:, _OWN_SCORE].sum())
    evidence[:, _OWN_SCORE] = evidence[:, _WEIGHT] * own_scores
    now = float(evidence[:, _OWN_SCORE].sum())
    if (destinations < 0).any() and 0 < now < then:
        for row in evidence[:, _CONFIDENCE].numpy():
            row[:] = np.interp(_SCALES.numpy() * now / then, _SCALES.numpy(), row)
    return evidence


def fitted_scale(evidence: Tensor, classifier: Classifier) -> float:
    """The scale nearest to the usual one at which the mean top score is the accuracy, or `caution` at most under it."""
    sums = evidence.sum(dim=0).numpy()
    if sums[_IMAGES] < _LEAST_IMAGES or sums[_WEIGHT] == 0:
        return classifier.usual_scale
    accuracy = sums[_RIGHT] / sums[_WEIGHT]
    confidence = sums[_CONFIDENCE] / sums[_WEIGHT]  # it rises with the scale
    bounds = np.minimum([accuracy - classifier.caution, accuracy], _CERTAINTY)
    lowest, highest = np.interp(bounds, confidence, _SCALES.numpy())
    return float(np.float32(np.clip(classifier.usual_scale, lowest, highest)))  # as it is saved


def by_class(evidence: Tensor | None, classifier: Classifier) -> Tensor:
    """Format 1 kept one row of the weight, the right answers and the confidence. Each class gets an equal share."""
    if evidence is None:  # it was saved only to predict
        return no_evidence()
    if evidence.ndim == 2:
        return evidence
    own_scores = classifier.own_scores()
    shares = evidence.repeat(len(own_scores), 1) / len(own_scores)
    weights = shares[:, 0]
    return torch.column_stack([weights, weights, shares[:, 1], weights * own_scores, shares[:, 2:]])


def _is_fair_sample(is_right: Tensor, is_returning: Tensor, growth: float) -> Tensor:
    """Corrections are none, since they were picked for being hard. They are few, or a mostly wrong minority."""
    returning = is_right[is_returning]
    are_mostly_wrong = 2 * int(returning.sum()) < len(returning)
    are_corrections = len(returning) < _LEAST_IMAGES or (are_mostly_wrong and growth < 1)
    return ~is_returning if are_corrections else torch.ones_like(is_returning)
