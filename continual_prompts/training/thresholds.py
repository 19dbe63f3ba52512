"""Choosing which answers to stand by, so that few of them are wrong."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.names import refuse_lookalikes
from ..data.passes import TaskImages
from ..methods.cache import FeatureCache
from ..methods.predictor import Predictor
from ..state.acceptance import Acceptance
from ..state.known_images import learned_among
from ..utils.metrics import chance_of_at_most, risk_curve
from .verdicts import verdicts

logger = logging.getLogger(__name__)

DOUBT = 0.05  # the chance that a threshold which does not keep the promise passes for one that does
NEAR_SHARES = (0.95, 0.9, 0.8, 0.6, 0.4)  # of the right answers, that lie within each limit on the distance


@dataclass(frozen=True, kw_only=True)
class CalibrationReport:
    """What `ContinualTrainer.calibrate` chose.

    Attributes:
        threshold: The least score that now gets a label.
        max_error: The share of labels that may be wrong, as it was asked for.
        coverage: The share of the taught classes' images that get a label.
        error: The share of all given labels that were wrong. It is under `max_error`, to allow for luck.
        images: The held-out images that were used.
        unknown_images: Of those, the images of classes that were never taught.
        unknown_accepted: Of those, the ones that still get a label.
        learned_images: Left out, because the model has learned them.

    Example:
        ```python
        report = trainer.calibrate("photos/held-out", max_error=0.05)
        print(f"{report.coverage:.0%} of images get a label")
        ```
    """

    threshold: float
    max_error: float
    coverage: float
    error: float
    images: int
    unknown_images: int
    unknown_accepted: int
    learned_images: int


class Limits(NamedTuple):
    accepted: int
    score: float
    distance: float


def calibrate(
    predictor: Predictor, cache: FeatureCache | None, data: TaskImages, max_error: float
) -> tuple[Acceptance, CalibrationReport]:
    refuse_lookalikes([*predictor.state.class_names, *data.images.class_names])
    is_learned = learned_among(data.images, predictor.state)
    first_copies = {pixels: row for row, pixels in reversed(list(enumerate(data.images.checksums)))}
    rows = sorted(row for row in first_copies.values() if not is_learned[row])
    is_taught = data.labels[rows] >= 0
    _refuse_too_few(int(is_taught.sum()), sum(is_learned), max_error)
    if any(is_learned):
        logger.warning("Leaving out %d image(s) that the model has learned, since they flatter it.", sum(is_learned))

    answers, scores, distances, _ = verdicts(predictor, cache, data, rows)
    is_right = answers == data.labels[rows]
    limits = widest_limits(scores, distances, is_right, max_error)
    if limits is None:
        raise ValueError(
            f"No threshold can promise at most {100 * max_error:g}% errors on these {len(rows)} images, "
            f"of which {int(is_right.sum())} are right. Allow more errors, or give more images."
        )
    is_accepted = (scores >= limits.score) & (distances <= limits.distance)
    report = CalibrationReport(
        threshold=limits.score,
        max_error=max_error,
        coverage=float(is_accepted[is_taught].double().mean()),
        error=float((~is_right[is_accepted]).double().mean()),
        images=len(rows),
        unknown_images=int((~is_taught).sum()),
        unknown_accepted=int(is_accepted[~is_taught].sum()),
        learned_images=sum(is_learned),
    )
    acceptance = Acceptance(
        score=limits.score,
        distance=limits.distance,
        max_error=max_error,
        coverage=report.coverage,
        images=len(rows),
        second_pass_threshold=predictor.method.config.second_pass_threshold,
    )
    return acceptance, report


def widest_limits(scores: Tensor, distances: Tensor, is_right: Tensor, max_error: float) -> Limits | None:
    """The limits that accept most images and still keep the promise, if any do."""
    if not is_right.any():
        return None
    found = []
    for distance in distances[is_right].quantile(torch.tensor(NEAR_SHARES), interpolation="higher").tolist():
        is_near = distances <= distance
        thresholds, accepted, wrong = risk_curve(scores[is_near], is_right[is_near])
        # Between two errors, the lowest threshold is the best.
        is_candidate = (wrong < wrong.roll(-1)).index_fill(0, torch.tensor(-1), True) & (wrong < max_error * accepted)
        for place in reversed(is_candidate.nonzero().flatten().tolist()):
            if _keeps_promise(int(wrong[place]), int(accepted[place]), max_error):
                found.append(Limits(int(accepted[place]), float(thresholds[place]), distance))
                break
    return max(found, default=None)


def _keeps_promise(wrong: int, accepted: int, max_error: float) -> bool:
    """By the exact binomial test. The next images have luck of their own, so errors count a deviation more."""
    return chance_of_at_most(wrong + round(math.sqrt(wrong)), accepted, max_error) <= DOUBT


def _refuse_too_few(images: int, learned: int, max_error: float) -> None:
    without_error = math.ceil(math.log(DOUBT) / math.log1p(-max_error))
    needed = math.floor((without_error - 2) / NEAR_SHARES[0]) + 2  # a few are beyond the limit on the distance
    if images < needed:
        others = f" The model has learned {learned} more, which do not count." if learned else ""
        raise ValueError(
            f"Too few images to promise at most {100 * max_error:g}% errors: that takes at least {needed} held-out "
            f"images of the model's classes, and there are {images}.{others} Give more, or allow more errors."
        )
