"""Correcting and forgetting images."""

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
from ..data.names import refuse_lookalikes, refuse_respellings
from ..data.passes import TaskImages
from ..methods.base import Method, encode_under, showing
from ..state import known_images
from ..state.known_images import Match
from ..state.model_state import ModelState
from ..utils.processes import Processes
from .ledger import Ledger, editing, require_editable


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
    refuse_lookalikes(images.class_names, known=before.class_names)
    refuse_respellings(set(images.class_names).difference(before.class_names), before.named_classes)
    _refuse_contradictions(images)
    images = _with_files(images, before, preprocessing)
    wrong = [one for one in known_images.matches(images, before) if one.label != images.labels[one.index_given]]
    is_new = known_images.new_among(images, before)
    relabelled = {match.index_given for match in wrong}
    added = {index for index in range(len(images)) if is_new[index]} - relabelled
    report = MendingReport(
        added=_files(images, added),
        relabelled=_files(images, relabelled),
        known=_files(images, set(range(len(images))) - added - relabelled),
    )
    if not (added or relabelled):
        return before, report

    with editing(method) as ledger:
        _take_out(ledger, method, preprocessing, images, wrong)
        origins = {match.index_given: before.finished[match.position].origin for match in wrong}
        for origin in dict.fromkeys(origins.get(index) for index in range(len(images))):
            if examples := images.where(new and origins.get(index) == origin for index, new in enumerate(is_new)):
                _put_in(ledger, method, preprocessing, examples, origin)
        after = ledger.close()
    return after.recording("correct", images.digest.encode()), _with_classes(report, before, after)


def without_images(
    method: Method[Any], preprocessing: Preprocessing, images: LabelledImages
) -> tuple[ModelState, MendingReport]:
    before = method.state
    require_editable(method, "forget images")
    images = _with_files(images, before, preprocessing)
    matches = known_images.matches(images, before)
    found = {match.index_given for match in matches}
    report = MendingReport(forgotten=_files(images, found), unknown=_files(images, set(range(len(images))) - found))
    if not matches:
        return before, report
    with editing(method) as ledger:
        _take_out(ledger, method, preprocessing, images, matches)
        after = ledger.close()
    if not after.class_names:
        raise ValueError("These are all the images that the model has. To empty it, undo its tasks.")
    return after.recording("forget", images.digest.encode()), _with_classes(report, before, after)


def _with_files(images: LabelledImages, state: ModelState, preprocessing: Preprocessing) -> LabelledImages:
    """A large JPEG is learned at a reduced size, so it has other pixels once opened. Its file stands in for it."""
    known = {match.index_given for match in known_images.matches(images, state)}
    files = {
        index: file
        for index in range(len(images))
        if index not in known and (file := _file_behind(images.image(index)))
    }
    if not files:
        return images
    sources = [files.get(index) or images.image(index) for index in range(len(images))]
    return replace(images, readers=unlabelled_images(sources, preprocessing).readers)


def _file_behind(image: object) -> str | None:
    """Of an opened picture that has not been changed since."""
    if not (isinstance(image, ImageFile) and isinstance(image.filename, str) and Path(image.filename).is_file()):
        return None
    with Image.open(image.filename) as original:
        return image.filename if original.tobytes() == image.tobytes() else None


def _put_in(
    ledger: Ledger, method: Method[Any], preprocessing: Preprocessing, images: LabelledImages, origin: int | None
) -> None:
    latest_tasks = dict(zip(method.class_names, method.index.latest_tasks().tolist(), strict=True))
    prompts = torch.tensor([latest_tasks.get(label, 0) for label in images.labels])  # as the second pass will choose
    known = known_images.record(images, images.class_names) | {"prompts": prompts}
    features = _features(method, len(method.state.tasks), preprocessing, images, prompts)
    ledger.add(images.class_names, known, features, origin)


def _take_out(
    ledger: Ledger, method: Method[Any], preprocessing: Preprocessing, images: LabelledImages, matches: Sequence[Match]
) -> None:
    """Each image is encoded again as the entry that holds it was."""
    indices: dict[int, dict[int, int]] = defaultdict(dict)  # by the entry's position, and the row in it
    for match in matches:
        indices[match.position][match.row] = match.index_given
    for position, by_row in indices.items():
        entry = method.state.finished[position]
        tasks = entry.task.index + entry.task.reaches_methods
        rows = torch.tensor(list(by_row))
        own_prompt = torch.full_like(entry.known_images.get()["hashes"], tasks - 1)
        prompts = entry.known_images.get().get("prompts", own_prompt)[rows].clamp(max=tasks - 1)
        features = _features(method, tasks, preprocessing, images, prompts, list(by_row.values()))
        ledger.take_out(position, rows, features)


def _features(
    method: Method[Any],
    tasks: int,
    preprocessing: Preprocessing,
    images: LabelledImages,
    prompts: Tensor,
    indices: Sequence[int] | None = None,
) -> list[Tensor]:
    """For each pass of the classifier, as the model made them when it had so many `tasks`.

    The second pass encodes each image under the task that `prompts` gives for it.
    """
    state = method.state
    assert state.classifier is not None
    indices = range(len(images)) if indices is None else indices
    earlier = tuple(entry for entry in state.finished if entry.task.index < tasks)
    then = showing(method, replace(state, finished=earlier))
    data = TaskImages(images, torch.empty(0), preprocessing, method.backbone.device, Processes())

    def under(task: int | None, rows: Sequence[int]) -> Tensor:
        return data.encode(partial(encode_under, then, task), rows)

    queries = under(state.query_task_of(tasks), indices)
    if len(state.classifier.passes) == 1:
        return [queries]
    prompted = torch.empty_like(queries)
    for task in prompts.unique().tolist():
        prompted[prompts == task] = under(task, torch.tensor(indices)[prompts == task].tolist())
    return [queries, prompted]


def _refuse_contradictions(images: LabelledImages) -> None:
    labels: dict[int, str] = {}
    for index, (pixels, label) in enumerate(zip(images.checksums, images.labels, strict=True)):
        if labels.setdefault(pixels, label) != label:
            raise ValueError(f"{file_of(images, index)} is given both as {labels[pixels]!r} and as {label!r}.")


def _files(images: LabelledImages, indices: set[int]) -> list[str]:
    return [file_of(images, index) for index in sorted(indices)]


def _with_classes(report: MendingReport, before: ModelState, after: ModelState) -> MendingReport:
    earlier = set(before.class_names)
    later = set(after.class_names)
    new = [name for name in after.class_names if name not in earlier]
    return replace(report, new_classes=new, removed_classes=[name for name in before.class_names if name not in later])
