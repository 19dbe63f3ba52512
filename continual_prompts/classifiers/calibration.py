"""The factor that turns class scores into logits whose softmax is the chance of being right."""

import math

import numpy as np
import torch
from torch import Tensor

_SCALES = torch.logspace(0, 2.5, 128)
DEFAULT_SCALE = 12.0  # typical for tens of classes; used until there is evidence
_LEAST_IMAGES = 10
_MEMORY = 1000  # images: older evidence fades, because it dates from when there were fewer classes
_CERTAINTY = 0.98  # without this cap, easy classes would give every image, even of an unknown class, a score of 1


def no_evidence() -> Tensor:
    """Three kinds of sum: images, right answers, and the top softmax score under each of the scales."""
    return torch.zeros(2 + len(_SCALES), dtype=torch.float64)


def add_evidence(evidence: Tensor, held_out_scores: Tensor, labels: Tensor) -> Tensor:
    right = (held_out_scores.argmax(dim=1) == labels).sum().item()
    confidence = [(scale * held_out_scores).softmax(dim=1).amax(dim=1).sum().item() for scale in _SCALES]
    return evidence * math.exp(-len(labels) / _MEMORY) + evidence.new_tensor([len(labels), right, *confidence])


def fitted_scale(evidence: Tensor) -> float:
    """The scale at which the mean top score equals the accuracy, up to the cap."""
    images, right, *confidence = evidence.tolist()
    if images < _LEAST_IMAGES:
        return DEFAULT_SCALE
    target = min(right, _CERTAINTY * images)
    scale = np.interp(target, confidence, _SCALES)  # confidence rises with the scale
    return float(np.float32(scale))  # as it is saved
