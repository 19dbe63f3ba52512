"""The scale that turns a classifier's scores into logits whose softmax is the chance of being right.

It is fitted to evidence: for each class, sums over its images, each scored as if it had been left out. The columns
are the images, the right answers, and the top softmax score under each of the scales.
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


def no_evidence() -> Tensor:
    return torch.zeros(0, 2 + len(_SCALES), dtype=torch.float64)


def add_evidence(evidence: Tensor, classifier: Classifier, scores: Tensor, labels: Tensor) -> Tensor:
    """With the held-out `scores` of a task's images. `evidence` has a row for each class that was known before it."""
    classes = scores.shape[1]
    is_right = scores.argmax(dim=1) == labels
    is_sample = _is_fair_sample(is_right, is_returning=labels < len(evidence)) & (classes > 1)
    columns = [torch.ones(len(labels)), is_right.float()]
    columns += [classifier.logits(scores, scale).softmax(dim=1).amax(dim=1) for scale in _SCALES.tolist()]
    added = sum_by_class(torch.stack(columns, dim=1)[is_sample].double(), labels[is_sample], classes)
    added[: len(evidence)] += evidence * math.exp(-int(is_sample.sum()) / _MEMORY)
    return added


def fitted_scale(evidence: Tensor, classifier: Classifier) -> float:
    """The scale nearest to the usual one at which the mean top score is the accuracy, or `caution` at most under it."""
    images, right, *confidence = evidence.sum(dim=0).tolist()
    if images < _LEAST_IMAGES:
        return classifier.usual_scale
    surest = min(right, _CERTAINTY * images)
    least_sure = min(right - classifier.caution * images, surest)
    lowest, highest = np.interp([least_sure, surest], confidence, _SCALES)  # confidence rises with the scale
    return float(np.float32(np.clip(classifier.usual_scale, lowest, highest)))  # as it is saved


def by_class(evidence: Tensor, classes: int) -> Tensor:
    """Format 1 kept one row for all classes, of which each now gets an equal share."""
    return evidence if evidence.ndim == 2 else (evidence / max(1, classes)).repeat(classes, 1)


def _is_fair_sample(is_right: Tensor, is_returning: Tensor) -> Tensor:
    """Images of known classes that are few, or mostly wrong, are corrections: they were picked for being hard."""
    returning = is_right[is_returning]
    are_corrections = len(returning) < _LEAST_IMAGES or 2 * int(returning.sum()) < len(returning)
    return ~is_returning if are_corrections else torch.ones_like(is_returning)
