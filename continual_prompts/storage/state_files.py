"""Between a model's state and the files that hold it."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..classifiers.base import Classifier, ClassifierTensors
from ..classifiers.scales import no_evidence
from ..state.model_state import DATA_DIGEST, FinishedTask, ModelState
from ..state.task import Task
from ..utils.lazy import Lazy
from ..utils.tensors import Tensors, from_group, into_group, outside_group
from .files import Bundle, SavedModel
from .manifest import MANIFEST_NAME, FileRecord, Manifest, StateFiles, TaskRecord
from .tensor_files import FixedTensors, TensorFiles, read_later, read_tensors

CLASSIFIER = "statistics"  # the group of the classifier's tensors, in the files that also hold the method's
IMAGES = "images"  # the group of the hashes, in a task's statistics file
_NO_CLASSIFIER = ClassifierTensors({}, Lazy(dict))
_OTHER_CLASSIFIER = f"classifier was edited in {MANIFEST_NAME}: the model's files are another one's. Put it back."


def bundle_state(state: ModelState, tokenizer: str | None, **description: Any) -> Bundle:
    """The files of `state`. `description` is the rest of the manifest."""
    contents = TensorFiles()
    # Saved like the preprocessing, so that loading needs the base's weights alone.
    constants = {"tokenizer": torch.frombuffer(bytearray(tokenizer.encode()), dtype=torch.uint8)} if tokenizer else {}

    def changing_files(state: ModelState) -> StateFiles:
        classifier = state.classifier.tensors() if state.classifier and state.tasks else _NO_CLASSIFIER
        shared_file = contents.add("shared", state.shared | constants | into_group(CLASSIFIER, classifier.predicting))
        if state.is_inference_only:
            return StateFiles(
                shared=shared_file, training=None, statistics=(None,) * len(state.finished), acceptance=state.acceptance
            )
        statistics = [into_group(IMAGES, one.known_images.get()) for one in state.finished]
        taught = [own for own, one in zip(statistics, state.finished, strict=True) if one.task.class_names]
        for own, tensors in zip(taught, classifier.by_task, strict=False):
            own.update(tensors.get())
        return StateFiles(
            shared=shared_file,
            training=contents.add("training", state.training.get() | into_group(CLASSIFIER, classifier.learning.get())),
            statistics=tuple(
                contents.add(f"statistics/{position:03d}", tensors) if tensors else None
                for position, tensors in enumerate(statistics)
            ),
            acceptance=state.acceptance,
        )

    tasks = [
        TaskRecord(
            name=entry.task.name,
            classes=entry.task.class_names,
            images=entry.task.images,
            file=_add_task(contents, position, entry.tensors, is_inference_only=state.is_inference_only),
            kind=entry.task.kind,
            date=entry.task.date,
        )
        for position, entry in enumerate(state.finished)
    ]
    manifest = Manifest(
        **description,
        **vars(changing_files(state)),
        tasks=tuple(tasks),
        undo=changing_files(state.previous.get()) if state.previous and not state.is_inference_only else None,
        history=state.history,
        steps_taken=state.steps_taken,
    )
    return Bundle(manifest, contents)


def for_inference(saved: SavedModel) -> Bundle:
    """A saved model's files, less all that predicting does not need."""
    manifest = saved.manifest
    contents = TensorFiles()
    tasks = tuple(
        replace(task, file=_add_task(contents, position, read_tensors(saved, task.file), is_inference_only=True))
        for position, task in enumerate(manifest.tasks)
    )
    shared = contents.add("shared", read_tensors(saved, manifest.shared))
    copy = replace(manifest, tasks=tasks, shared=shared, training=None, statistics=(None,) * len(tasks), undo=None)
    return Bundle(copy, contents)


def load_state(saved: SavedModel, empty: ModelState) -> ModelState:
    """The saved state. `empty` is the model's state before its first task. Only what predicts is read now."""
    manifest = saved.manifest
    empty = replace(empty, is_inference_only=manifest.is_inference_only)
    tasks = Task.numbered(
        Task(name=record.name, class_names=record.classes, images=record.images, kind=record.kind, date=record.date)
        for record in manifest.tasks
    )
    task_tensors = [FixedTensors(read_tensors(saved, record.file)) for record in manifest.tasks]
    later = {record.path: read_later(saved, record) for record in manifest.files}

    def state_of(files: StateFiles) -> ModelState:
        statistics: list[Lazy[Tensors]] = [later[record.path] if record else Lazy(dict) for record in files.statistics]
        known_images = (file.map(partial(from_group, IMAGES)) for file in statistics)
        state = replace(
            empty, finished=tuple(map(FinishedTask, tasks, task_tensors, known_images)), acceptance=files.acceptance
        )
        shared = later[files.shared.path].get()
        if files is manifest.undo and not from_group(CLASSIFIER, shared):  # only the method's part was kept
            state = replace(state, classifier=None)
        return _filled(state, shared, later[files.training.path] if files.training else Lazy(dict), statistics)

    return replace(
        state_of(manifest),
        previous=Lazy(partial(state_of, manifest.undo)) if manifest.undo else None,
        history=manifest.history,
        steps_taken=manifest.steps_taken,
    )


def saved_tokenizer(saved: SavedModel) -> str:
    """The JSON of the model's tokenizer."""
    return read_tensors(saved, saved.manifest.shared)["tokenizer"].numpy().tobytes().decode()


def upgraded_evidence(classifier: Classifier, evidence: Tensor) -> Tensor:
    """Format 2 kept one row for each class, without a rival. Format 1 kept one for all, which they now share."""
    if evidence.shape[-1] == no_evidence().shape[1]:
        return evidence
    own_scores = classifier.own_scores()
    classes = len(own_scores)
    if evidence.ndim == 1:
        sums = evidence.repeat(classes, 1) / classes
    else:
        sums = torch.column_stack([evidence[:, 1:3], evidence[:, 4:]])
    class_ids = torch.arange(classes)
    return torch.column_stack([class_ids, class_ids, sums[:, 0], own_scores, sums[:, 1:], sums[:, 1:]])


def _add_task(contents: TensorFiles, position: int, tensors: Tensors, *, is_inference_only: bool) -> FileRecord:
    if is_inference_only:
        tensors = {name: tensor for name, tensor in tensors.items() if name != DATA_DIGEST}
    return contents.add(f"tasks/{position:03d}", tensors)


def _filled(state: ModelState, shared: Tensors, training: Lazy[Tensors], statistics: list[Lazy[Tensors]]) -> ModelState:
    """With the files' tensors divided between the method and the classifier."""
    shared = {name: tensor for name, tensor in shared.items() if name != "tokenizer"}
    if state.classifier is None or not state.tasks:
        if f"{CLASSIFIER}/scale" in shared:
            raise ValueError(_OTHER_CLASSIFIER)
        return replace(state, shared=shared, training=training)
    # A copy that only predicts has no task's statistics.
    taught = [index for index, task in enumerate(state.entries) if task.class_names and not state.is_inference_only]
    saved = ClassifierTensors(
        predicting=from_group(CLASSIFIER, shared),
        learning=training.map(partial(from_group, CLASSIFIER)),
        by_task=[statistics[index] for index in taught],
    )
    try:
        classifier = state.classifier.restored(saved, [state.entries[index].class_ids for index in taught])
    except KeyError:
        raise ValueError(_OTHER_CLASSIFIER) from None
    holder = Lazy.of(saved.predicting) if "evidence" in saved.predicting else saved.learning  # as in format 1
    evidence = holder.map(lambda tensors: tensors.get("evidence", no_evidence()))
    if not state.is_inference_only:  # or it is never used, and what would upgrade it is gone
        evidence = evidence.map(partial(upgraded_evidence, classifier.main))
    classifier = replace(classifier, evidence=evidence)
    training = training.map(partial(outside_group, CLASSIFIER))
    return replace(state, shared=outside_group(CLASSIFIER, shared), training=training, classifier=classifier)
