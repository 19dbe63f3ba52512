"""The scales that turn a classifier's scores into logits whose softmax is the chance of being right.

Each class has one, for the images that it wins. It is fitted to the evidence of the classes around it, so that easy
and hard kinds of image each get their own. Evidence is sums over images, each scored as if it had been left out.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .base import Classifier
from .class_sums import sum_by_class

_SCALES = torch.logspace(0, 2.5, 128).double()
_LEAST_IMAGES = 10
_MEMORY = 1000  # images of a neighbourhood: older evidence fades, because it dates from when there were fewer classes
_CERTAINTY = 0.98  # without this cap, easy classes would give every image, even of an unknown class, a score of 1
_DISCOUNT = 0.2  # of evidence from other features
_CROWDED = 0.7  # of the mean spacing; closer classes are another kind of image, which the usual scale does not suit
_NEIGHBOURS = 4
_WIDTH = 3.0  # of a neighbourhood, in distances from its centre to the last of so many neighbours
_CENTRES = 512  # of neighbourhoods, at most, so that fitting stays linear in the classes

# The evidence has a row for each class of each task, oldest first. An outcome is the sum of the right answers, and
# then that of the top softmax score under each scale. The spare one is without the rival, for when that is retired.
_CLASS, _RIVAL, _IMAGES, _OWN_SCORE = range(4)
_OUTCOME = slice(4, 5 + len(_SCALES))
_SPARE_OUTCOME = slice(_OUTCOME.stop, None)


def no_evidence() -> Tensor:
    return torch.zeros(0, _OUTCOME.stop + 1 + len(_SCALES), dtype=torch.float64)


def evidence_of(classifier: Classifier, scores: Tensor, labels: Tensor, known: int = 0, growth: float = 0) -> Tensor:
    """From the held-out `scores` of a task's images.

    So many classes were `known` before it, and `growth` is its images of them, over the images that they had.
    """
    is_sample = _is_fair_sample(scores.argmax(dim=1) == labels, labels < known, growth) & (scores.shape[1] > 1)
    scores = scores[is_sample]
    labels = labels[is_sample]
    class_ids, rows, images = labels.unique(return_inverse=True, return_counts=True)

    def outcome(scores: Tensor) -> Tensor:
        confidence = [classifier.logits(scores, scale).softmax(dim=1).amax(dim=1) for scale in _SCALES.float()]
        return sum_by_class(torch.column_stack([scores.argmax(dim=1) == labels, *confidence]), rows, len(images))

    rivals = sum_by_class(scores.scatter(1, labels[:, None], -torch.inf), rows, len(images)).argmax(dim=1)
    outcomes = outcome(scores), outcome(classifier.without_rivals(scores, labels, rivals[rows]))
    return torch.column_stack([class_ids, rivals, images, classifier.own_scores()[class_ids], *outcomes]).double()


def images_in(evidence: Tensor) -> float:
    return float(evidence[:, _IMAGES].sum())


def errors_in(evidence: Tensor) -> float:
    """The held-out images that were answered wrongly."""
    return float((evidence[:, _IMAGES] - evidence[:, _OUTCOME.start]).sum())


def discounted(evidence: Tensor) -> Tensor:
    """For features that have changed since: it decides only for as long as there is little other evidence."""
    weights = torch.full_like(evidence, _DISCOUNT)
    weights[:, [_CLASS, _RIVAL, _OWN_SCORE]] = 1
    return weights * evidence


def regrouped(evidence: Tensor, destinations: Tensor) -> Tensor:
    """With class i moved to `destinations[i]`. A retired class takes with it its rows and the errors it caused."""
    evidence = evidence.clone()
    evidence[:, :_IMAGES] = F.pad(destinations, (0, 1), value=-1)[evidence[:, :_IMAGES].long()]
    is_unrivalled = (evidence[:, _RIVAL] < 0) | (evidence[:, _RIVAL] == evidence[:, _CLASS])
    evidence[is_unrivalled, _OUTCOME] = evidence[is_unrivalled, _SPARE_OUTCOME]
    return evidence[evidence[:, _CLASS] >= 0]


def fitted_scales(evidence: Tensor, classifier: Classifier) -> Tensor:
    """[classes]: nearest to the usual scale, where the mean top score is the accuracy or `caution` at most under it."""
    if not len(classifier.counts()):
        return torch.empty(0)
    nearness, homes = _neighbourhoods(classifier)
    own_scores = classifier.own_scores().double().clamp(min=1e-6)
    scales = np.full(len(nearness), classifier.usual_scale)
    class_ids = evidence[:, _CLASS].long()
    nearness = nearness[:, class_ids]  # [neighbourhoods, rows]
    shortfall = (_LEAST_IMAGES - nearness @ evidence[:, _IMAGES]).clamp(min=0)  # which all the evidence makes up
    nearness = nearness + shortfall.unsqueeze(1) / evidence[:, _IMAGES].sum()
    images = nearness * evidence[:, _IMAGES]
    newer_images = images.sum(dim=1, keepdim=True) - images.cumsum(dim=1)
    weights = nearness * (-newer_images / _MEMORY).exp()
    counted = weights * evidence[:, _IMAGES]
    # Where the scores have shrunk since the evidence was taken, a larger scale does what a smaller one did.
    shrinkage = counted @ evidence[:, _OWN_SCORE] / (counted @ own_scores[class_ids])
    crowding = (_CROWDED * counted.sum(dim=1) / (counted @ own_scores[class_ids])).clamp(min=1).numpy()
    outcomes = (weights @ evidence[:, _OUTCOME] / counted.sum(dim=1, keepdim=True)).numpy()
    for place in ((evidence[:, _IMAGES].sum() >= _LEAST_IMAGES) & (shrinkage > 0)).nonzero().flatten().tolist():
        accuracy, *confidence = outcomes[place]  # the confidence rises with the scale
        bounds = np.minimum([accuracy - classifier.caution, accuracy], _CERTAINTY)
        scales[place] = np.clip(
            crowding[place] * scales[place], *np.interp(bounds, confidence, _SCALES * shrinkage[place])
        )
    return torch.from_numpy(scales).float()[homes]


def _neighbourhoods(classifier: Classifier) -> tuple[Tensor, Tensor]:
    """How much each class belongs to each, from 0 to 1 [neighbourhoods, classes], and each class's own [classes]."""
    means = F.normalize(classifier.class_means())
    distances = (1 - means[:: 1 + (len(means) - 1) // _CENTRES] @ means.T).double().clamp(min=1e-6)
    widths = _WIDTH * distances.kthvalue(min(1 + _NEIGHBOURS, len(means)), keepdim=True).values
    homes = distances.argmin(dim=0)
    widths = widths.minimum(widths[homes].T)  # or a tight cluster would swamp a loose class beside it
    return (-((distances / widths) ** 4)).exp(), homes


def _is_fair_sample(is_right: Tensor, is_returning: Tensor, growth: float) -> Tensor:
    """Corrections are none, since they were picked for being hard. They are few, or a mostly wrong minority."""
    returning = is_right[is_returning]
    are_mostly_wrong = 2 * int(returning.sum()) < len(returning)
    are_corrections = len(returning) < _LEAST_IMAGES or (are_mostly_wrong and growth < 1)
    return ~is_returning if are_corrections else torch.ones_like(is_returning)
