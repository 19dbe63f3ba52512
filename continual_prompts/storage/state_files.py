"""Between a model's state and the files that hold it."""

from dataclasses import replace
from typing import Any

import torch

from ..classifiers.base import ClassifierTensors
from ..state.model_state import FinishedTask, ModelState
from ..state.task import Task
from ..utils.lazy import Lazy
from ..utils.tensors import Tensors, from_group, into_group, outside_group
from .files import Bundle, SavedModel, describe, serialise
from .manifest import FileRecord, Manifest, StateFiles, TaskRecord

CLASSIFIER = "statistics"  # the group of the classifier's tensors, in the files that also hold the method's


def bundle_state(state: ModelState, tokenizer: str | None, **description: Any) -> Bundle:
    """The files of `state`. `description` is the rest of the manifest."""
    contents: dict[str, bytes] = {}
    # Saved like the preprocessing, so that loading needs the base's weights alone.
    constants = {"tokenizer": torch.frombuffer(bytearray(tokenizer.encode()), dtype=torch.uint8)} if tokenizer else {}

    def file(stem: str, tensors: Tensors) -> FileRecord:
        content = serialise(tensors)
        record = describe(stem, content)
        contents[record.path] = content
        return record

    def changing_files(state: ModelState) -> StateFiles:
        shared = state.shared | constants
        training = state.training.get()
        if state.classifier and state.tasks:
            classifier = state.classifier.tensors()
            shared = shared | into_group(CLASSIFIER, classifier.predicting)
            training = training | into_group(CLASSIFIER, classifier.learning.get())
        return StateFiles(shared=file("shared", shared), training=file("training", training))

    tasks = [
        TaskRecord(
            name=entry.task.name,
            classes=entry.task.class_names,
            images=entry.task.images,
            file=file(f"tasks/{position:03d}", entry.tensors),
        )
        for position, entry in enumerate(state.finished)
    ]
    manifest = Manifest(
        **description,
        **vars(changing_files(state)),
        tasks=tuple(tasks),
        undo=changing_files(state.previous.get()) if state.previous else None,
        history=state.history,
        steps_taken=state.steps_taken,
    )
    return Bundle(manifest, contents)


def load_state(saved: SavedModel, empty: ModelState) -> ModelState:
    """The saved state. `empty` is the model's state before its first task. Only what predicts is read now."""
    manifest = saved.manifest
    finished: list[FinishedTask] = []
    for record in manifest.tasks:
        task = Task.following([entry.task for entry in finished], record.name, record.classes, record.images)
        finished.append(FinishedTask(task, saved.tensors(record.file)))

    def state_of(tasks: list[FinishedTask], files: Manifest | StateFiles) -> Lazy[ModelState]:
        training = saved.tensors_later(files.training)
        blank = replace(empty, finished=tuple(tasks))
        return saved.tensors_later(files.shared).map(lambda shared: _filled(blank, shared, training))

    return replace(
        state_of(finished, manifest).get(),
        previous=state_of(finished[:-1], manifest.undo) if manifest.undo else None,
        history=manifest.history,
        steps_taken=manifest.steps_taken,
    )


def saved_tokenizer(saved: SavedModel) -> str:
    """The JSON of the model's tokenizer."""
    return saved.tensors(saved.manifest.shared)["tokenizer"].numpy().tobytes().decode()


def _filled(state: ModelState, shared: Tensors, training: Lazy[Tensors]) -> ModelState:
    """With the files' tensors divided between the method and the classifier."""
    shared = {name: tensor for name, tensor in shared.items() if name != "tokenizer"}
    if state.classifier is None or not state.tasks:
        return replace(state, shared=shared, training=training)
    learning = training.map(lambda tensors: from_group(CLASSIFIER, tensors))
    saved = ClassifierTensors(from_group(CLASSIFIER, shared), learning)
    return replace(
        state,
        shared=outside_group(CLASSIFIER, shared),
        training=training.map(lambda tensors: outside_group(CLASSIFIER, tensors)),
        classifier=state.classifier.restored(saved, [task.class_ids for task in state.tasks]),
    )
