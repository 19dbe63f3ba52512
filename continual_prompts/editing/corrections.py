"""Correcting and forgetting images."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from PIL.ImageFile import ImageFile
from torch import Tensor

from ..data.images.preprocessing import Preprocessing
from ..data.labelled import LabelledImages, file_of
from ..data.loading import unlabelled_images
from ..data.passes import TaskImages
from ..methods.base import Method, encode_under, showing
from ..state import known_images
from ..state.known_images import Match
from ..state.model_state import CARRIED, ModelState
from ..utils.processes import Processes
from .ledger import Ledger, editing, require_editable

logger = logging.getLogger(__name__)

NAMED = 5  # images or classes, at most, in warnings


@dataclass(frozen=True, kw_only=True)
class MendingReport:
    """What `add_examples` or `forget` did. An image is named by its file, or else by its place among those given.

    Attributes:
        added: Images that were new to the model.
        relabelled: Images that it had learned under another label.
        forgotten: Images that were taken out.
        known: Images that it had under this label already, and that changed nothing.
        unknown: Images that it was asked to forget, and never learned.
        new_classes: Classes that the examples created.
        removed_classes: Classes that lost their last image, and so are gone.

    Example:
        ```python
        report = model.forget(["mug.jpg", "cup.jpg"])
        print(report.forgotten, report.unknown)
        ```
    """

    added: list[str] = field(default_factory=list)
    relabelled: list[str] = field(default_factory=list)
    forgotten: list[str] = field(default_factory=list)
    known: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    new_classes: list[str] = field(default_factory=list)
    removed_classes: list[str] = field(default_factory=list)


def with_examples(
    method: Method[Any], preprocessing: Preprocessing, images: LabelledImages
) -> tuple[ModelState, MendingReport]:
    before = method.state
    require_editable(method, "add examples", "This one can learn them as a task.")
    if not before.tasks:
        raise ValueError("This model has learned nothing yet, so it has nothing to correct. Teach it a task first.")
    before.refuse_rivals(images.class_names)
    _refuse_contradictions(images)
    data = _with_files(method, preprocessing, images)
    images = data.images
    wrong = [one for one in known_images.matches(images, before) if one.label != images.labels[one.index_given]]
    is_new = known_images.new_among(images, before)
    origins = {match.index_given: before.finished[match.position].origin for match in wrong}
    outcomes = ["relabelled" if index in origins else "added" if new else "known" for index, new in enumerate(is_new)]
    if set(outcomes) == {"known"}:
        return before, _report(images, outcomes, before, before)

    (correction,) = ModelState().recording("correct", images.digest.encode()).corrections.values()
    with editing(method) as ledger:
        _take_out(ledger, data, wrong)
        for origin in dict.fromkeys(origins.get(index) for index in range(len(images))):
            if examples := images.where(new and origins.get(index) == origin for index, new in enumerate(is_new)):
                _put_in(ledger, replace(data, images=examples), origin, correction)
        after = ledger.close()
    report = _report(images, outcomes, before, after)
    for name in report.new_classes[:NAMED]:
        for known in difflib.get_close_matches(name, before.class_names, n=1):
            logger.warning("%r is a new class. If you meant %r, give its images again with that label.", name, known)
    return after.recording("correct", images.digest.encode()), report


def without_images(
    method: Method[Any], preprocessing: Preprocessing, images: LabelledImages
) -> tuple[ModelState, MendingReport]:
    before = after = method.state
    require_editable(method, "forget images")
    data = _with_files(method, preprocessing, images)
    if matches := known_images.matches(data.images, before):
        with editing(method) as ledger:
            _take_out(ledger, data, matches)
            after = ledger.close().recording("forget", data.images.digest.encode())
        if not after.class_names:
            raise ValueError("These are all the images that the model has. To empty it, undo its tasks.")
    found = {match.index_given for match in matches}
    outcomes = ["forgotten" if index in found else "unknown" for index in range(len(data))]
    report = _report(data.images, outcomes, before, after)
    if unknown := report.unknown:
        more = f" and {len(unknown) - NAMED} more" if len(unknown) > NAMED else ""
        logger.warning("The model has not learned %s%s.", ", ".join(unknown[:NAMED]), more)
    return after, report


def _with_files(method: Method[Any], preprocessing: Preprocessing, images: LabelledImages) -> TaskImages:
    """A large JPEG is learned at a reduced size, so it has other pixels once opened. Its file stands in for it."""
    known = {match.index_given for match in known_images.matches(images, method.state)}
    files = [None if index in known else _file_behind(images.image(index)) for index in range(len(images))]
    if any(files):
        sources = [file or images.image(index) for index, file in enumerate(files)]
        images = replace(images, readers=unlabelled_images(sources, preprocessing).readers)
    return TaskImages(images, torch.empty(0), preprocessing, method.backbone.device, Processes())


def _file_behind(image: object) -> str | None:
    """Of an opened picture that has not been changed since."""
    if not (isinstance(image, ImageFile) and isinstance(image.filename, str) and Path(image.filename).is_file()):
        return None
    with Image.open(image.filename) as original:
        return image.filename if original.tobytes() == image.tobytes() else None


def _put_in(ledger: Ledger, data: TaskImages, origin: int | None, correction: int) -> None:
    method = ledger.method
    images = data.images
    latest_tasks = dict(zip(method.class_names, method.index.latest_tasks().tolist(), strict=True))
    prompts = torch.tensor([latest_tasks.get(label, 0) for label in images.labels])  # as the second pass will choose
    known = known_images.record(images, images.class_names) | {"prompts": prompts}
    known["corrections"] = torch.full_like(prompts, correction)  # so that combining can tell what a copy took out
    features = _features(method, len(method.state.tasks), data, prompts, range(len(data)))
    ledger.add(images.class_names, known, features, origin)


def _take_out(ledger: Ledger, data: TaskImages, matches: Sequence[Match]) -> None:
    """Each image is encoded again as the entry that holds it was."""
    if carried := sum(CARRIED in ledger.method.state.finished[match.position].tensors for match in matches):
        logger.warning(
            "%d of these images were learned before the model was combined or moved. They no longer count in their "
            "old class, but their part in its mean stays until its last such image goes.",
            carried,
        )
    indices: dict[int, dict[int, int]] = defaultdict(dict)  # by the entry's position, and the row in it
    for match in matches:
        indices[match.position][match.row] = match.index_given
    for position, by_row in indices.items():
        entry = ledger.method.state.finished[position]
        tasks = entry.task.index + entry.task.reaches_methods
        rows = torch.tensor(list(by_row))
        own_prompt = torch.full_like(entry.known["hashes"], tasks - 1)
        prompts = entry.known.get("prompts", own_prompt)[rows].clamp(max=tasks - 1)
        ledger.take_out(position, rows, _features(ledger.method, tasks, data, prompts, list(by_row.values())))


def _features(method: Method[Any], tasks: int, data: TaskImages, prompts: Tensor, rows: Sequence[int]) -> list[Tensor]:
    """For each pass of the classifier, as the model made them when it had so many `tasks`.

    The second pass encodes each image under the task that `prompts` gives for it.
    """
    state = method.state
    assert state.classifier is not None
    then = showing(method, replace(state, finished=tuple(one for one in state.finished if one.task.index < tasks)))
    query_task = state.query_task_of(tasks)
    by_look = [data.encode(partial(encode_under, then, query_task, look=look), rows) for look in method.looks]
    if len(state.classifier.passes) == 1:
        return by_look
    (queries,) = by_look
    prompted = torch.empty_like(queries)
    for task in prompts.unique().tolist():
        own_rows = torch.tensor(rows)[prompts == task].tolist()
        prompted[prompts == task] = data.encode(partial(encode_under, then, task), own_rows)
    return [queries, prompted]


def _refuse_contradictions(images: LabelledImages) -> None:
    labels: dict[int, str] = {}
    for index, (pixels, label) in enumerate(zip(images.checksums, images.labels, strict=True)):
        if labels.setdefault(pixels, label) != label:
            raise ValueError(f"{file_of(images, index)} is given both as {labels[pixels]!r} and as {label!r}.")


def _report(images: LabelledImages, outcomes: Sequence[str], before: ModelState, after: ModelState) -> MendingReport:
    """Each image's outcome names one of the report's fields."""
    files = defaultdict(list)
    for index, outcome in enumerate(outcomes):
        files[outcome].append(file_of(images, index))
    earlier = set(before.class_names)
    later = set(after.class_names)
    new = [name for name in after.class_names if name not in earlier]
    removed = [name for name in before.class_names if name not in later]
    return MendingReport(**files, new_classes=new, removed_classes=removed)
