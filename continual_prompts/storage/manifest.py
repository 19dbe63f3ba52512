"""`continual_config.json`: everything about a saved model that is not a tensor."""

import hashlib
import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from ..backbones.records import BaseIdentity
from ..data.images.preprocessing import Preprocessing
from ..data.names import distinct_classes
from ..state.acceptance import Acceptance
from ..state.kinds import Kind
from ..utils.settings import Count, Fraction, Index, Settings, checked
from .migrations import FORMAT_VERSION, migrate

MANIFEST_NAME = "continual_config.json"
MAX_MANIFEST_BYTES = 64 * 2**20
SUBFOLDERS = ("tasks", "statistics")
TENSOR_FILE = re.compile(r"((tasks|statistics)/[0-9]{3,}|shared|training)-[0-9a-f]{16}\.safetensors")


@dataclass(kw_only=True)
class FileRecord(Settings):
    path: str
    sha256: str
    size: Index

    def __post_init__(self) -> None:
        super().__post_init__()
        if not TENSOR_FILE.fullmatch(self.path):  # so a manifest cannot point outside its folder
            raise ValueError(f"{self.path!r} is not a name that a model's file can have.")

    def matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


@dataclass(kw_only=True)
class TaskRecord(Settings):
    name: str
    classes: tuple[str, ...]  # one for each row of the task's tensors, so merged ones repeat and a retired one is ""
    images: Index
    file: FileRecord
    kind: Kind = "task"
    date: str | None = None

    @property
    def class_names(self) -> list[str]:
        return distinct_classes(self.classes)


@dataclass(kw_only=True)
class StateFiles(Settings):
    """The files, and the calibration, that a later task may replace."""

    shared: FileRecord
    training: FileRecord | None  # None if it was saved only to predict
    statistics: tuple[FileRecord | None, ...]  # one for each task; None for a task of format 1
    acceptance: Acceptance | None = None

    @property
    def state_files(self) -> list[FileRecord]:
        return [self.shared, *filter(None, [self.training, *self.statistics])]


@dataclass(kw_only=True)
class Measurement(Settings):
    """The last evaluation since the last task."""

    accuracy: Fraction
    images: Count
    classes: Count
    data: str | None = None  # the name of its file, folder or Hub data set, with no folders above it
    learned_images: Index = 0  # of `images`, those that the model had learned, which flatter it


@dataclass(kw_only=True)
class Manifest(StateFiles):
    format_version: Count = FORMAT_VERSION  # in which it was saved
    method: str
    config: dict[str, Any]
    preprocessing: Preprocessing
    base: BaseIdentity
    tasks: tuple[TaskRecord, ...]
    undo: StateFiles | None  # as they were before the last task
    history: tuple[str, ...]  # each change's kind and digest, by which a save knows what it may replace
    steps_taken: Index  # by all tasks, so that a tracker's curve goes on where it stopped
    measurement: Measurement | None
    setting_checksums: dict[str, str]  # of the settings that must not be edited

    @property
    def input_sizes(self) -> str:
        """In words."""
        glance = self.config.get("glance_size")
        return f"{self.preprocessing.size} px" + (f", after a glance at {glance} px" if glance else "")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > MAX_MANIFEST_BYTES:
                raise ValueError(f"It is larger than the limit of {MAX_MANIFEST_BYTES:,} bytes.")
            values = json.loads(path.read_bytes())
            if (version := checked("format_version", values["format_version"], Count)) <= FORMAT_VERSION:
                return cls._verified(values)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: {error.args[0]} is missing.") from error
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from error
        raise ValueError(
            f"{path} has format {version}, newer than the format {FORMAT_VERSION} that this release reads. "
            "Upgrade continual-prompts."
        )

    @classmethod
    def _verified(cls, values: dict[str, Any]) -> Self:
        """The checksums are of the JSON as it was saved, so they are checked before a migration renames anything."""
        if values.pop("checksum") != _checksum(values):
            raise ValueError("Its tasks, classes or files are not the ones that were saved.")
        found = _setting_checksums(values)
        fixed = values["setting_checksums"] if values["format_version"] > 1 else {}
        for name, expected in fixed.items():
            if found.get(name) != expected:
                raise ValueError(f"{name} was edited, and what the model has learned depends on it. Put it back.")
        migrate(values)
        # Under today's names, since a push or an export writes this manifest again.
        free = found.keys() - fixed.keys()
        renewed = {name: checksum for name, checksum in _setting_checksums(values).items() if name not in free}
        return cls.from_dict(values | {"setting_checksums": renewed})

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.statistics) != len(self.tasks):
            raise ValueError("statistics must have an entry for each task.")

    def to_bytes(self) -> bytes:
        values = {"format_version": FORMAT_VERSION} | replace(self, format_version=FORMAT_VERSION).to_dict()
        return (json.dumps(values | {"checksum": _checksum(values)}, indent=2, ensure_ascii=False) + "\n").encode()

    @property
    def files(self) -> list[FileRecord]:
        undo_files = self.undo.state_files if self.undo else []
        return [*(task.file for task in self.tasks), *self.state_files, *undo_files]

    @property
    def is_inference_only(self) -> bool:
        return self.training is None

    @property
    def learned_tasks(self) -> list[TaskRecord]:
        """Without the removed ones, and the examples between them."""
        return [task for task in self.tasks if task.kind == "task"]

    @property
    def class_names(self) -> list[str]:
        return distinct_classes(name for task in self.tasks for name in task.classes)

    def check_replaces(self, stored: "Manifest", place: str) -> None:
        """Refuse, unless this model has gone through every change that the `stored` one has."""
        if (self.method, self.base.fingerprint.signs) != (stored.method, stored.base.fingerprint.signs):
            raise FileExistsError(f"{place} holds another model. Choose a new place.")
        if self.is_inference_only and not stored.is_inference_only:
            raise FileExistsError(f"{place} holds the whole model, which could then learn no more. Choose a new place.")
        if self.history[: len(stored.history)] != stored.history:
            own = [(task.name, task.file) for task in self.tasks]
            lost = ", ".join(task.name for task in stored.learned_tasks if (task.name, task.file) not in own)
            tasks = f"tasks that this model has not learned, or has learned otherwise: {lost}"
            raise FileExistsError(
                f"{place} holds {tasks if lost else 'changes to its classes or tasks that this model lacks'}. "
                "Load the model from there and go on with that one, or choose a new place."
            )


def setting_checksums(method: str, config: Mapping[str, Any], preprocessing: Preprocessing) -> dict[str, str]:
    """One for each setting, so that an edited one can be named."""
    return _setting_checksums({"method": method, "config": config, "preprocessing": preprocessing.to_dict()})


def _setting_checksums(values: Mapping[str, Any]) -> dict[str, str]:
    settings = {"method": values["method"]}
    for table in ("config", "preprocessing"):
        settings |= {f"{table}.{name}": value for name, value in values[table].items()}
    # Other programs that rewrite JSON may reorder its keys, or spell 1.0 as 1.
    settings = json.loads(json.dumps(settings), parse_int=float)
    return {name: f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}" for name, value in settings.items()}


def _checksum(values: Mapping[str, Any]) -> str:
    """Of the JSON of any format. It ties the class names to the tensors, whose rows follow their order."""
    files = [task["file"] for task in values["tasks"]]
    for state in filter(None, [values, values["undo"]]):
        files += [state["shared"], state["training"], *(state["statistics"] if values["format_version"] > 1 else ())]
    parts = [[task["classes"] for task in values["tasks"]], [file["sha256"] for file in files if file]]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
