"""Accuracy on labelled images, and what lies behind it."""

import logging
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.labelled import file_of
from ..data.names import in_natural_order
from ..data.passes import TaskImages
from ..predicting.cache import FeatureCache
from ..predicting.outputs import known_classes
from ..predicting.predictor import Predictor
from ..state.known_images import scenes_among
from ..state.task import ids_of
from ..utils.metrics import risk_curve, wilson_interval
from .report import Confusion, Coverage, EvaluationReport, WrongAnswer
from .verdicts import Verdicts, verdicts

logger = logging.getLogger(__name__)

CURVE_POINTS = 100


def evaluate(
    predictor: Predictor,
    cache: FeatureCache | None,
    data: TaskImages,
    classes: Sequence[str] | None,
    groups: Sequence[str] | None,
) -> EvaluationReport:
    """`groups` has a value for each row of the data."""
    state = predictor.state
    images = data.images
    names = state.class_names
    known = set(names)
    unknown = [name for name in images.class_names if name not in known]
    chosen = ids_of(names if classes is None else known_classes(classes, names), names)
    is_first, is_learned = scenes_among(images, state)
    is_chosen = torch.isin(data.labels, chosen)
    rows = (is_chosen & is_first).nonzero().flatten().tolist()
    if not rows:
        raise ValueError(f"None of the data's classes is among the model's. The data has {images.class_names!r:.200}.")
    if unknown and classes is None:
        logger.warning("Leaving out %d class(es) that the model has not learned, such as %r.", len(unknown), unknown[0])

    found = verdicts(predictor, cache, data, rows, chosen.sort().values)
    labels = data.labels[rows]
    is_right = found.answers == labels
    counts = labels.bincount(minlength=len(names))
    right = labels[is_right].bincount(minlength=len(names))
    by_class = {names[one]: (int(right[one]), int(counts[one])) for one in chosen.tolist()}
    tasks = [task for task in state.tasks if task.kind == "task"]
    by_task = {task.name: (int(right[task.live_ids].sum()), int(counts[task.live_ids].sum())) for task in tasks}
    by_group = _tallies([groups[images.rows[row]] for row in rows], is_right) if groups else {}
    errors = _errors(data, rows, found, names)
    confusions = Counter((error.label, error.answer) for error in errors)
    untaught_rows = (is_first & (data.labels < 0)).nonzero().flatten().tolist()
    return EvaluationReport(
        accuracy=int(is_right.sum()) / len(rows),
        images=len(rows),
        per_class=_accuracies(by_class),
        per_task=_accuracies(by_task),
        per_classifier={name: float((answers == labels).double().mean()) for name, answers in found.partial.items()},
        images_per_class=_counts(by_class),
        unknown_classes=unknown,
        right=int(is_right.sum()),
        interval=wilson_interval(int(is_right.sum()), len(rows)),
        images_per_task=_counts(by_task),
        per_group=_accuracies(by_group),
        images_per_group=_counts(by_group),
        learned_images=int(is_learned[rows].sum()),
        repeated_images=int(is_chosen.sum()) - len(rows),
        errors=errors,
        confusions=[Confusion(*pair, count) for pair, count in confusions.most_common()],
        coverage_curve=_coverage_curve(found.scores, is_right),
        calibrated=None if classes else _calibrated(predictor, cache, data, untaught_rows, found, is_right),
    )


Tallies = dict[str, tuple[int, int]]  # the right images and all images, by name


def _tallies(values: Sequence[str], is_right: Tensor) -> Tallies:
    counts = Counter(values)
    right = Counter(value for value, own in zip(values, is_right.tolist(), strict=True) if own)
    return {value: (right[value], counts[value]) for value in in_natural_order(counts)}


def _accuracies(tallies: Tallies) -> dict[str, float]:
    return {name: right / images for name, (right, images) in tallies.items() if images}


def _counts(tallies: Tallies) -> dict[str, int]:
    return {name: images for name, (_, images) in tallies.items() if images}


def _errors(data: TaskImages, rows: Sequence[int], found: Verdicts, names: Sequence[str]) -> list[WrongAnswer]:
    images = data.images
    errors = [
        WrongAnswer(file_of(images, row), images.rows[row], images.labels[row], names[answer], score)
        for row, answer, score in zip(rows, found.answers.tolist(), found.scores.tolist(), strict=True)
        if names[answer] != images.labels[row]
    ]
    return sorted(errors, key=lambda error: error.score, reverse=True)


def _coverage_curve(scores: Tensor, is_right: Tensor) -> list[Coverage]:
    thresholds, accepted, wrong = risk_curve(scores, is_right)
    places = torch.linspace(0, len(thresholds) - 1, min(CURVE_POINTS, len(thresholds))).round().long()
    points = zip(thresholds[places].tolist(), accepted[places].tolist(), wrong[places].tolist(), strict=True)
    return [Coverage(threshold, count / len(scores), errors / count) for threshold, count, errors in points]


def _calibrated(
    predictor: Predictor,
    cache: FeatureCache | None,
    data: TaskImages,
    untaught_rows: list[int],
    found: Verdicts,
    is_right: Tensor,
) -> Coverage | None:
    """As in calibrating, a label for an image of an untaught class is an error."""
    acceptance = predictor.acceptance
    if acceptance is None:
        return None
    accepted = is_right[acceptance.accepts(found.scores, found.distances)]
    untaught_accepted = 0
    if untaught_rows:
        untaught = verdicts(predictor, cache, data, untaught_rows)
        untaught_accepted = int(acceptance.accepts(untaught.scores, untaught.distances).sum())
    errors = int((~accepted).sum()) + untaught_accepted
    return Coverage(acceptance.score, len(accepted) / len(is_right), errors / max(1, len(accepted) + untaught_accepted))
