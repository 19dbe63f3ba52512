"""Between what a method knows and the files that hold it."""

from typing import Any

import torch

from .data.preprocessing import Preprocessing
from .methods.base import Knowledge, Method, Task
from .methods.registry import method_for
from .storage.files import Bundle, SavedModel, describe, serialise
from .storage.manifest import Manifest, Measurement, TaskRecord


class Archive:
    def __init__(self, method: Method[Any], preprocessing: Preprocessing) -> None:
        self.method, self.preprocessing = method, preprocessing
        self.measurement: Measurement | None = None
        self.steps_taken = 0
        self._memory_source: SavedModel | None = None  # set while the training file is still unread

    def bundle(self) -> Bundle:
        self.fetch_memory()
        knowledge = self.method.snapshot()
        groups = {f"tasks/{index:03d}": tensors for index, tensors in enumerate(knowledge.task_tensors)}
        groups |= {"shared": knowledge.shared, "training": knowledge.memory}
        if self.method.reads_text:  # saved like the preprocessing, so that loading needs the base's weights alone
            tokenizer = bytearray(self.method.backbone.text.tokenizer_json.encode())
            groups["shared"] = {**knowledge.shared, "tokenizer": torch.frombuffer(tokenizer, dtype=torch.uint8)}
        contents = {stem: serialise(tensors) for stem, tensors in groups.items()}
        *task_files, shared, training = (describe(stem, content) for stem, content in contents.items())
        manifest = Manifest(
            method=method_for(self.method.config).name,
            config=self.method.config.from_dict(self.method.config.to_dict()).to_dict(),  # only what will load again
            preprocessing=self.preprocessing,
            base=self.method.backbone.identity,
            tasks=tuple(
                TaskRecord(name=task.name, classes=task.class_names, images=task.images, file=file)
                for task, file in zip(knowledge.tasks, task_files, strict=True)
            ),
            shared=shared,
            training=training,
            steps_taken=self.steps_taken,
            measurement=self.measurement,
        )
        return Bundle(manifest, dict(zip((file.path for file in manifest.files), contents.values(), strict=True)))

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
        self.measurement, self.steps_taken, self._memory_source = manifest.measurement, manifest.steps_taken, saved
        if saved.is_local and saved.locate(manifest.training.path).exists():
            self.fetch_memory()  # now, since the next save into that folder deletes the file

    def fetch_memory(self) -> None:
        """Read the training file, which predicting does without."""
        if source := self._memory_source:
            self.method.memory = source.tensors(source.manifest.training)
            self._memory_source = None
