"""Between what a method knows and the files that hold it."""

import hashlib
from typing import Any

import torch

from .data.preprocessing import Preprocessing
from .methods.base import Method
from .methods.knowledge import Knowledge, Task, Tensors
from .methods.registry import method_for
from .storage.files import Bundle, SavedModel, describe, serialise
from .storage.manifest import FileRecord, Manifest, Measurement, TaskRecord, UndoRecord


class Archive:
    def __init__(self, method: Method[Any], preprocessing: Preprocessing) -> None:
        self.method, self.preprocessing = method, preprocessing
        self.measurement: Measurement | None = None
        self.steps_taken = 0
        self.history: tuple[str, ...] = ()
        self._earlier: Knowledge | None = None
        # Each is set while its files are still unread, since predicting does without them.
        self._memory_source: SavedModel | None = None
        self._earlier_source: SavedModel | None = None

    def record(self, change: str, details: bytes, earlier: Knowledge | None) -> None:
        """Note a change that has been made, and what undoing the last task would now go back to."""
        self.history = (*self.history, f"{change} {hashlib.sha256(details).hexdigest()[:16]}")
        self._earlier, self.measurement = earlier, None
        self._memory_source = self._earlier_source = None  # those files describe the model before the change

    @property
    def undone_tasks(self) -> int:
        return sum(entry.startswith("undo ") for entry in self.history)

    def before_last_task(self) -> Knowledge | None:
        """None if that is no longer known: only one earlier state is kept."""
        now = self.method.snapshot()
        if len(now.tasks) == 1:
            return Knowledge((), (), {}, {})
        if (source := self._earlier_source) and (undo := source.manifest.undo):
            shared, memory = source.tensors(undo.shared), source.tensors(undo.training)
            shared.pop("tokenizer", None)
            self._earlier, self._earlier_source = Knowledge(now.tasks[:-1], now.task_tensors[:-1], shared, memory), None
        return self._earlier

    def fetch_memory(self) -> None:
        if source := self._memory_source:
            self.method.memory = source.tensors(source.manifest.training)
            self._memory_source = None

    def bundle(self) -> Bundle:
        self.fetch_memory()
        knowledge, earlier, contents = self.method.snapshot(), self.before_last_task(), {}

        def file(stem: str, tensors: Tensors) -> FileRecord:
            content = serialise(tensors)
            record = describe(stem, content)
            contents[record.path] = content
            return record

        def changing_files(state: Knowledge) -> dict[str, Any]:
            shared = file("shared", state.shared | self._tokenizer())
            return {"shared": shared, "training": file("training", state.memory)}

        task_files = [file(f"tasks/{index:03d}", tensors) for index, tensors in enumerate(knowledge.task_tensors)]
        manifest = Manifest(
            method=method_for(self.method.config).name,
            config=self.method.config.from_dict(self.method.config.to_dict()).to_dict(),  # only what will load again
            preprocessing=self.preprocessing,
            base=self.method.backbone.identity,
            tasks=tuple(
                TaskRecord(name=task.name, classes=task.class_names, images=task.images, file=record)
                for task, record in zip(knowledge.tasks, task_files, strict=True)
            ),
            **changing_files(knowledge),
            undo=UndoRecord(**changing_files(earlier)) if earlier and earlier.tasks else None,
            history=self.history,
            steps_taken=self.steps_taken,
            measurement=self.measurement,
        )
        return Bundle(manifest, contents)

    def load(self, saved: SavedModel) -> None:
        manifest, backbone = saved.manifest, self.method.backbone
        if not backbone.identity.fingerprint.matches(manifest.base.fingerprint):
            raise ValueError(
                f"The base model {backbone.name or backbone.identity.architecture} has other weights than the one "
                f"that this model learned on: {manifest.base.name or 'an unnamed ' + manifest.base.architecture}. "
                "If it was changed after loading, rebuild it and call ContinualModel.from_pretrained(base, path)."
            )
        # Keep a name that still works. A folder may have moved, and then the new place is the better name.
        if manifest.base.revision or not backbone.identity.name:
            backbone.identity = manifest.base
        tasks: list[Task] = []
        for record in manifest.tasks:
            tasks.append(Task.following(tasks, record.name, record.classes, record.images))
        task_tensors = tuple(saved.tensors(record.file) for record in manifest.tasks)
        shared = saved.tensors(manifest.shared)
        if self.method.reads_text:
            backbone.text.set_tokenizer(shared.pop("tokenizer").numpy().tobytes().decode())
        self.method.restore(Knowledge(tuple(tasks), task_tensors, shared, {}))
        self.measurement, self.steps_taken, self.history = manifest.measurement, manifest.steps_taken, manifest.history
        self._memory_source = self._earlier_source = saved
        # A folder's files are read now, since the next save into that folder deletes them.
        if saved.is_on_disk(manifest.training):
            self.fetch_memory()
        if manifest.undo and saved.is_on_disk(manifest.undo.training):
            self.before_last_task()

    def _tokenizer(self) -> Tensors:
        """Saved like the preprocessing, so that loading needs the base's weights alone."""
        if not self.method.reads_text:
            return {}
        content = bytearray(self.method.backbone.text.tokenizer_json.encode())
        return {"tokenizer": torch.frombuffer(content, dtype=torch.uint8)}
