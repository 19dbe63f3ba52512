"""Choosing which answers to stand by, so that few of them are wrong."""

import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from scipy.special import bdtr
from torch import Tensor

from ..state.acceptance import Acceptance
from ..state.known_images import scenes_among
from ..utils.metrics import risk_curve
from .exam import Exam

logger = logging.getLogger(__name__)

ErrorRate = Annotated[float, Field(gt=0, lt=1, description="a share between 0 and 1, such as 0.02")]

DOUBT = 0.05  # the chance that a threshold which does not keep the promise passes for one that does
NEAR_SHARES = (0.95, 0.7, 0.4)  # of the taught classes' images, that lie within each limit on the distance
STEP = 1.01  # each threshold in a sequence accepts so many times as many images as the one before
RESTART = 4  # a sequence starts afresh whenever they have grown by this factor


@dataclass(frozen=True, kw_only=True)
class CalibrationReport:
    """What `ContinualModel.calibrate` chose.

    Attributes:
        threshold: The least score that now gets a label.
        max_error: The share of labels that may be wrong, as it was asked for.
        coverage: The share of the taught classes' images that get a label.
        error: The share of all given labels that were wrong. It is under `max_error`, to allow for luck.
        images: The held-out images that were used: the first of each scene.
        unknown_images: Of those, the images of classes that were never taught.
        unknown_accepted: Of those, the ones that still get a label.
        learned_images: Left out, because the model has learned their scenes.
        repeated_images: Left out, as further copies or frames of a scene.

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
    repeated_images: int


class Limits(NamedTuple):
    accepted: int
    score: float
    distance: float


def calibrate(exam: Exam, max_error: float) -> tuple[Acceptance, CalibrationReport]:
    predictor, data, _ = exam
    is_first, is_learned = scenes_among(data.images, predictor.state)
    rows = (is_first & ~is_learned).nonzero().flatten()
    learned = int(is_learned.sum())
    repeated = len(data) - len(rows) - learned
    is_taught = data.labels[rows] >= 0
    left_out = f" Left out: {learned} image(s) of learned scenes, and {repeated} repeat(s) of a scene."
    left_out = left_out if learned or repeated else ""
    if not is_taught.any():
        raise ValueError(f"Calibrating takes held-out images of the model's classes, and there are 0.{left_out}")

    answers, scores, distances, _ = exam.verdicts(rows)
    is_right = answers == data.labels[rows]
    limits_for = partial(widest_limits, scores, distances, is_right, is_taught)
    limits = limits_for(max_error)
    if limits is None:
        rates = (percent / 100 for percent in range(math.floor(100 * max_error) + 1, 100))
        raise ValueError(_refusal(max_error, is_taught, is_right, next(filter(limits_for, rates), None)) + left_out)
    if left_out:
        logger.warning(left_out.strip())
    is_accepted = (scores >= limits.score) & (distances <= limits.distance)
    report = CalibrationReport(
        threshold=limits.score,
        max_error=max_error,
        coverage=float(is_accepted[is_taught].double().mean()),
        error=float((~is_right[is_accepted]).double().mean()),
        images=len(rows),
        unknown_images=int((~is_taught).sum()),
        unknown_accepted=int(is_accepted[~is_taught].sum()),
        learned_images=learned,
        repeated_images=repeated,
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


def widest_limits(
    scores: Tensor, distances: Tensor, is_right: Tensor, is_taught: Tensor, max_error: float
) -> Limits | None:
    """The limits that accept most images and still keep the promise, if any do."""
    # Only against images of untaught classes is a tighter limit on the distance worth its part of the doubt.
    shares = torch.tensor(NEAR_SHARES[:1] if is_taught.all() else NEAR_SHARES)
    found = []
    for distance in distances[is_taught].quantile(shares, interpolation="higher").tolist():
        is_near = distances <= distance
        thresholds, accepted, wrong = risk_curve(scores[is_near], is_right[is_near])
        for place in _proven(accepted.numpy(), wrong.numpy(), max_error, DOUBT / len(shares))[-1:]:
            found.append(Limits(int(accepted[place]), float(thresholds[place]), distance))
    return max(found, default=None)


def _proven(accepted: np.ndarray, wrong: np.ndarray, max_error: float, doubt: float) -> list[int]:
    """The thresholds whose error rate is at most `max_error`. The chance that any of them is not is at most `doubt`.

    This is the fallback procedure (Wiens, 2003). Thresholds take the exact binomial test in a sequence that the errors
    do not affect, from the highest down. One that passes hands its doubt on, and one that fails uses it up. A single
    start would end at the first unlucky error, so the doubt is shared among several.
    """
    total = int(accepted[-1])
    starts = [min(total, _fewest_images(max_error, doubt))]
    while (later := _starts(len(starts) + 1, max_error, doubt))[-1] <= total:
        starts = later
    sizes = np.unique([*starts, *np.geomspace(starts[0], total, 2 + int(math.log(total / starts[0], STEP))).round()])
    proven = []
    at_stake = 0.0
    for size in sizes:
        place = int(accepted.searchsorted(size))
        at_stake += doubt / len(starts) * (size in starts)
        if at_stake and bdtr(wrong[place], accepted[place], max_error) <= at_stake:
            proven.append(place)
        else:
            at_stake = 0.0
    return proven


def _starts(count: int, max_error: float, doubt: float) -> list[int]:
    return [_fewest_images(max_error, doubt / count) * RESTART**power for power in range(count)]


def _fewest_images(max_error: float, doubt: float) -> int:
    """That prove an error rate, if none of them is wrong."""
    return math.ceil(math.log(doubt) / math.log1p(-max_error))


def _refusal(max_error: float, is_taught: Tensor, is_right: Tensor, lowest_error: float | None) -> str:
    promise = f"promise at most {100 * max_error:g}% errors"
    needed = math.floor((_fewest_images(max_error, DOUBT) - 2) / NEAR_SHARES[0]) + 2  # a few are beyond the limit
    cause = f"No threshold can {promise} on these {len(is_right)} images, of which {int(is_right.sum())} are right."
    if (images := int(is_taught.sum())) < needed:
        cause = (
            f"Too few images to {promise}: that takes at least {needed} held-out images of the model's classes, "
            f"and there are {images}."
        )
    if lowest_error is None:
        return f"{cause} Give more images."
    return f"{cause} Give more images, or allow more errors: the lowest max_error that works is {lowest_error}."
