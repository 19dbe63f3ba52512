"""Accuracy on labelled images, and what lies behind it."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..data.labelled import LabelledImages, file_of
from ..data.names import in_natural_order
from ..data.sources.listing import read_column
from ..data.sources.splits import EVALUATION_SPLITS
from ..predicting.outputs import known_classes
from ..state.known_images import scenes_among
from ..state.task import ids_of
from ..storage.manifest import Measurement
from ..utils.metrics import risk_curve, wilson_interval
from .exam import Exam, Verdicts
from .report import Confusion, Coverage, EvaluationReport, WrongAnswer

logger = logging.getLogger(__name__)

CURVE_POINTS = 100


def evaluate(exam: Exam, classes: Sequence[str] | None = None, groups: Sequence[str] | None = None) -> EvaluationReport:
    """`groups` has a value for each row of the data."""
    state = exam.predictor.state
    images = exam.data.images
    if groups is not None and len(groups) != len(images.sources):
        raise ValueError(f"by has {len(groups)} values, and the data has {len(images.sources)} rows.")
    names = state.class_names
    unknown = list(compress(images.class_names, ids_of(images.class_names, names) < 0))
    chosen = names if classes is None else known_classes(classes, names)
    is_first, is_learned = scenes_among(images, state)
    is_chosen = ids_of(images.labels, chosen) >= 0
    rows = (is_chosen & is_first).nonzero().flatten()
    if not len(rows):
        raise ValueError(f"None of the data's classes is among the model's. The data has {images.class_names!r:.200}.")
    if unknown and classes is None:
        logger.warning("Leaving out %d class(es) that the model has not learned, such as %r.", len(unknown), unknown[0])

    found = exam.verdicts(rows, ids_of(chosen, names).sort().values)
    labels = exam.data.labels[rows]
    is_right = found.answers == labels
    right = int(is_right.sum())
    label_names = [images.labels[row] for row in rows.tolist()]
    values = [str(groups[images.rows[row]]) for row in rows.tolist()] if groups else []
    tasks = {task.name: set(task.class_names) for task in state.tasks if task.kind == "task"}
    per_class, images_per_class = _tally(label_names, is_right, {name: [name] for name in chosen})
    per_task, images_per_task = _tally(label_names, is_right, tasks)
    per_group, images_per_group = _tally(values, is_right, {value: [value] for value in in_natural_order(values)})
    errors = [
        WrongAnswer(file_of(images, row), images.rows[row], images.labels[row], names[answer], score)
        for row, answer, score in zip(rows.tolist(), found.answers.tolist(), found.scores.tolist(), strict=True)
        if names[answer] != images.labels[row]
    ]
    errors.sort(key=lambda error: error.score, reverse=True)
    confusions = Counter((error.label, error.answer) for error in errors)
    return EvaluationReport(
        accuracy=right / len(rows),
        images=len(rows),
        per_class=per_class,
        per_task=per_task,
        per_classifier={name: float((answers == labels).double().mean()) for name, answers in found.partial.items()},
        images_per_class=images_per_class,
        unknown_classes=unknown,
        right=right,
        interval=wilson_interval(right, len(rows)),
        images_per_task=images_per_task,
        per_group=per_group,
        images_per_group=images_per_group,
        learned_images=int(is_learned[rows].sum()),
        repeated_images=int(is_chosen.sum()) - len(rows),
        errors=errors,
        confusions=[Confusion(*pair, count) for pair, count in confusions.most_common()],
        coverage_curve=_coverage_curve(found.scores, is_right),
        calibrated=None if classes else _calibrated(exam, found, is_right, is_first & ~is_chosen),
    )


def column_of(data: Any, name: str) -> Sequence[str]:
    if isinstance(data, LabelledImages):
        raise ValueError("Loaded images have no columns. Pass the data itself, or a value for each row as by.")
    return read_column(data, name, EVALUATION_SPLITS, None)


def for_card(report: EvaluationReport, images: LabelledImages) -> Measurement:
    return Measurement(
        accuracy=report.accuracy,
        images=report.images,
        classes=len(report.per_class),
        data=images.name,
        learned_images=report.learned_images,
    )


def _tally(
    keys: Sequence[str], is_right: Tensor, members: Mapping[str, Collection[str]]
) -> tuple[dict[str, float], dict[str, int]]:
    """For each name that has any images, their accuracy and their number. An image's key must be among its members."""
    images = Counter(keys)
    right = Counter(compress(keys, is_right.tolist()))
    counts = {name: count for name, own in members.items() if (count := sum(images[key] for key in own))}
    return {name: sum(right[key] for key in members[name]) / count for name, count in counts.items()}, counts


def _coverage_curve(scores: Tensor, is_right: Tensor) -> list[Coverage]:
    thresholds, accepted, wrong = risk_curve(scores, is_right)
    places = torch.linspace(0, len(thresholds) - 1, min(CURVE_POINTS, len(thresholds))).round().long()
    points = zip(thresholds[places].tolist(), accepted[places].tolist(), wrong[places].tolist(), strict=True)
    return [Coverage(threshold, count / len(scores), errors / count) for threshold, count, errors in points]


def _calibrated(exam: Exam, found: Verdicts, is_right: Tensor, is_untaught: Tensor) -> Coverage | None:
    """As in calibrating, a label for an image of an untaught class is an error."""
    acceptance = exam.predictor.state.acceptance
    if acceptance is None:
        return None
    is_accepted = acceptance.accepts(found.scores, found.distances)
    labelled = int(is_accepted.sum())
    if is_untaught.any():
        untaught = exam.verdicts(is_untaught.nonzero().flatten())
        labelled += int(acceptance.accepts(untaught.scores, untaught.distances).sum())
    errors = labelled - int(is_right[is_accepted].sum())
    return Coverage(acceptance.score, int(is_accepted.sum()) / len(is_right), errors / max(1, labelled))
