"""Labels that look wrong: of single images, which are named, and of whole classes, which are refused."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..classifiers.doubts import doubts
from ..data.labelled import LabelledImages, file_of
from ..data.passes import TaskData, TaskImages
from ..methods.base import Method
from ..predicting.predictor import Predictor
from ..state.known_images import matches
from ..state.model_state import ModelState
from ..utils.devices import full_precision
from .plan import TaskPlan

DEVIATIONS = 1.75  # by which a suspect's margin stands out from the task's usual ones

JUDGED_IMAGES = (5, 24)  # of a class: with fewer they may be corrections, and more would tell nothing new
STRANGE_ACCURACY = 1 / 3
STRANGE_RANK = 0.15  # the share of the other classes that fit its images better; by chance it is a half
STRANGE_CLASSES = 1 / 3  # a new camera makes about one class in twenty look strange
FAMILIAR_ACCURACY = 0.9
FEW_CLASSES = 3  # among so few, other things often get the right name by chance
FAR = 1.5  # times the distance at which a class's own images lie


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


def suspect_labels(plan: TaskPlan, data: TaskData | None, method: Method[Any]) -> list[SuspectLabel]:
    """Likeliest first. `data` is of the plan's taught images, if any, with the queries that `method` makes."""
    certain = _contradictions(plan.given, plan.before)
    named = {suspect.row for suspect in certain}
    names = list(dict.fromkeys([*plan.before.class_names, *plan.taught.class_names]))
    misfits = _misfits(data, method, names) if data and data.queries.numel() else []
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


def _misfits(data: TaskData, method: Method[Any], names: list[str]) -> list[SuspectLabel]:
    """The images that lie nearer to another class."""
    classifier = method.state.classifier
    with full_precision(data.device):
        earlier = classifier.main.moments() if classifier else None
        is_suspect = torch.zeros_like(data.is_new)
        for _ in range(2):  # wrong labels of one kind vouch for each other, so the second round leaves them out
            is_trusted = data.is_new & ~is_suspect
            margins, rivals = doubts(data.queries, data.labels, earlier, is_trusted, method.feature_parts)
            is_suspect = _stand_out(margins)
    images = data.images
    return [
        SuspectLabel(file_of(images, row), images.rows[row], images.labels[row], names[rivals[row]], "looks alike")
        for row in margins.argsort(descending=True, stable=True)[: int(is_suspect.sum())].tolist()
    ]


def _stand_out(margins: torch.Tensor) -> torch.Tensor:
    """Where classes are hard to tell apart, many right labels have a margin a little over 0 too."""
    judged = margins[margins.isfinite()]
    if not len(judged):
        return margins > 0
    usual = judged.median()
    deviation = 1.5 * (judged - usual).abs().median()
    return margins > max(0.0, float(usual + DEVIATIONS * deviation))


def refuse_reused_names(predictor: Predictor, data: TaskImages, is_new: torch.Tensor) -> None:
    """A known class's name for something else would ruin that class.

    Refuse if many returning classes look strange to the model, or any does while the others look as they did.
    """
    state = predictor.state
    least, most = JUDGED_IMAGES
    judged = {}
    for label in data.labels[data.labels < len(state.class_names)].unique().tolist():
        rows = (is_new & (data.labels == label)).nonzero().flatten().tolist()
        if len(rows) >= least and state.class_names[label] not in state.named_classes:  # a name alone may mislead
            judged[state.class_names[label]] = rows[:: 1 + (len(rows) - 1) // most]
    method = predictor.method
    # These methods' own heads keep a class's old rows, and are too often wrong to judge by.
    if not judged or (predictor.classifier is None and (method.reads_text or method.prompts_images)):
        return
    rows = [row for own in judged.values() for row in own]
    others = max(1, len(state.class_names) - 1)
    answers = data.encode(lambda pixel_values: torch.column_stack(predictor.answer(pixel_values)[:2]), rows)
    logits, distances = answers[:, :-1], answers[:, -1]
    sizes = [len(own) for own in judged.values()]
    ranks = ((logits > logits.gather(1, data.labels[rows, None])).sum(dim=1) / others).split(sizes)
    accuracies = torch.stack([(own == 0).float().mean() for own in ranks])
    is_strange = (accuracies < STRANGE_ACCURACY) & (torch.stack([own.mean() for own in ranks]) > STRANGE_RANK)
    if len(state.class_names) <= FEW_CLASSES:  # a new camera is as far, so only a mere number is doubted for that
        is_far = torch.stack([own.median() > FAR for own in distances.split(sizes)])
        is_strange |= is_far & torch.tensor([name.isdecimal() for name in judged])
    stand_out = is_strange.any() and accuracies[~is_strange].mean() >= FAMILIAR_ACCURACY
    if stand_out or is_strange.sum() >= STRANGE_CLASSES * len(judged):
        names = [repr(name) for name, strange in zip(judged, is_strange, strict=True) if strange]
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        raise ValueError(
            f"The new images of {', '.join(names[:20])}{more} do not look like what the model has learned under "
            "that name, so nothing was learned. If they are other things, as when each task numbers its classes from "
            "0, give them new names. If they are the same, use --same-classes or same_classes=True."
        )
