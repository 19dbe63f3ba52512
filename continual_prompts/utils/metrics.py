"""Plain functions over predictions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def forgetting(accuracies: Sequence[Sequence[float]]) -> float:
    """L2P's measure: how far each earlier task ends below its best, on average.

    `accuracies[after][task]` is the accuracy on `task`, once the task `after` is learned.
    """
    *earlier, final = accuracies
    drops = [max(row[task] for row in earlier[task:]) - final[task] for task in range(len(earlier))]
    return sum(drops) / max(1, len(drops))


def calibration_error(scores: Tensor, right: Tensor, bins: int = 15) -> float:
    """The expected gap between the top score and the accuracy, over equally wide bins of the score."""
    bin_ids = (scores * bins).long().clamp(max=bins - 1)
    return float(torch.bincount(bin_ids, scores.double() - right.double()).abs().sum() / len(scores))


def auroc(known: Tensor, unknown: Tensor) -> float:
    """The chance that an image of a known class scores higher than one of an unknown class. A tie counts half."""
    ordered = unknown.sort().values
    beaten = torch.searchsorted(ordered, known) + torch.searchsorted(ordered, known, right=True)
    return float(beaten.double().mean() / (2 * len(unknown)))


def sureness(scores: Tensor, distances: Tensor) -> Tensor:
    """One number for the two things that a calibrated model judges an answer by. Without distances, the score."""
    return scores - distances.where(distances > 0, 1).log()


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The range that holds the true accuracy with 95% confidence."""
    z = 1.96
    centre = right + z**2 / 2
    reach = z * math.sqrt(right * (total - right) / total + z**2 / 4)
    return max(0.0, (centre - reach) / (total + z**2)), min(1.0, (centre + reach) / (total + z**2))


def sign_test(wins: int, losses: int) -> float:
    """The chance that a fair coin splits so unevenly, either way. On two classifiers' answers it is McNemar's test."""
    from scipy.stats import binomtest  # a slow import

    return float(binomtest(wins, wins + losses).pvalue) if wins or losses else 1.0


def risk_curve(scores: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each distinct score from the highest down, the answers that reach it, and the wrong ones among those."""
    ordered, order = scores.sort(descending=True)
    thresholds, ties = ordered.unique_consecutive(return_counts=True)
    accepted = ties.cumsum(0)
    return thresholds, accepted, (~right[order]).cumsum(0)[accepted - 1]
