"""Images whose labels look wrong."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import torch

from ..classifiers.doubts import doubts
from ..classifiers.scaled import ScaledClassifier
from ..data.labelled import LabelledImages, file_of
from ..data.passes import TaskData
from ..state.known_images import matches
from ..state.model_state import ModelState
from .plan import TaskPlan

DEVIATIONS = 1.75  # by which a suspect's margin stands out from the task's usual ones


@dataclass(frozen=True)
class SuspectLabel:
    """A training image whose label looks wrong. It was learned all the same.

    Attributes:
        file: Its path, or its place in the data if it has none.
        row: Its place in the data, from 0.
        label: The one that it was given.
        suggestion: The class that it looks like, or that the same picture also has.
        reason: "same picture" if it has both labels, here or in an earlier task, and otherwise "looks alike".

    Example:
        ```python
        for suspect in trainer.train_task("photos/spring").suspect_labels:
            print(f"{suspect.file} is labelled {suspect.label}, but may be {suspect.suggestion}")
        ```
    """

    file: str
    row: int
    label: str
    suggestion: str
    reason: Literal["same picture", "looks alike"]


def suspect_labels(plan: TaskPlan, data: TaskData | None, classifier: ScaledClassifier | None) -> list[SuspectLabel]:
    """Likeliest first. `data` is of the plan's taught images, if any, with the queries that `classifier` reads."""
    certain = _contradictions(plan.given, plan.before)
    named = {suspect.row for suspect in certain}
    names = list(dict.fromkeys([*plan.before.class_names, *plan.taught.class_names]))
    misfits = _misfits(data, classifier, names) if data and data.queries.numel() else []
    return certain + [suspect for suspect in misfits if suspect.row not in named]


def _contradictions(images: LabelledImages, state: ModelState) -> list[SuspectLabel]:
    """The images that have another label too, among `images` or in the model."""
    labels: dict[int, set[str]] = defaultdict(set)
    for pixels, label in zip(images.checksums, images.labels, strict=True):
        labels[pixels].add(label)
    for match in matches(images, state):
        labels[images.checksums[match.index_given]].add(match.label)
    return [
        SuspectLabel(file_of(images, index), images.rows[index], label, min(others), "same picture")
        for index, label in enumerate(images.labels)
        if (others := labels[images.checksums[index]] - {label})
    ]


def _misfits(data: TaskData, classifier: ScaledClassifier | None, names: list[str]) -> list[SuspectLabel]:
    """The images that lie nearer to another class."""
    with torch.autocast("cpu", enabled=False):
        earlier = classifier.main.moments() if classifier else None
        is_suspect = torch.zeros_like(data.is_new)
        for _ in range(2):  # wrong labels of one kind vouch for each other, so the second round leaves them out
            margins, rivals = doubts(data.queries, data.labels, earlier, data.is_new & ~is_suspect)
            is_suspect = stand_out(margins)
    images = data.images
    return [
        SuspectLabel(file_of(images, row), images.rows[row], images.labels[row], names[rivals[row]], "looks alike")
        for row in margins.argsort(descending=True, stable=True)[: int(is_suspect.sum())].tolist()
    ]


def stand_out(margins: torch.Tensor) -> torch.Tensor:
    """Where classes are hard to tell apart, many right labels have a margin a little over 0 too."""
    judged = margins[margins.isfinite()]
    if not len(judged):
        return margins > 0
    usual = judged.median()
    deviation = 1.5 * (judged - usual).abs().median()
    return margins > max(0.0, float(usual + DEVIATIONS * deviation))
