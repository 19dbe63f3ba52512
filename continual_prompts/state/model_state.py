"""Everything that a model has learned, as one value."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from ..backbones.lora import has_lora
from ..classifiers.two_pass import TwoPassClassifier
from ..utils.lazy import Lazy
from ..utils.tensors import Tensors
from .task import Task, classes_of

BY_NAME = "by_name"  # marks the tensors of a task that had names, and no images


@dataclass(frozen=True)
class FinishedTask:
    task: Task
    tensors: Tensors  # what the method's `end_task` returned, and the LoRA
    known_images: Lazy[Tensors]  # their hashes and labels; empty for a task of format 1


@dataclass(frozen=True, eq=False)
class ModelState:
    """Neither it nor its tensors ever change, so a change is one assignment, and going back is keeping the old one.

    Attributes:
        finished: The tasks, oldest first. All tensors are on the CPU.
        shared: The method's tensors that predicting needs and later tasks replace.
        training: The method's tensors that only further learning needs.
        classifier: None if the method uses its own.
        previous: The state before the last task, while that is known. Only one step back is kept.
        history: The kind and a digest of each change so far, by which a save knows what it may replace.
        steps_taken: By all tasks, so that a tracker's curve goes on where it stopped.
    """

    finished: tuple[FinishedTask, ...] = ()
    shared: Tensors = field(default_factory=dict)
    training: Lazy[Tensors] = field(default_factory=lambda: Lazy(dict))
    classifier: TwoPassClassifier | None = None
    previous: "Lazy[ModelState] | None" = None
    history: tuple[str, ...] = ()
    steps_taken: int = 0

    @cached_property
    def tasks(self) -> tuple[Task, ...]:
        """Those that methods and classifiers see. A task of only known images has no classes, and is left out."""
        return tuple(entry.task for entry in self.finished if entry.task.class_names)

    @cached_property
    def task_tensors(self) -> tuple[Tensors, ...]:
        return tuple(entry.tensors for entry in self.finished if entry.task.class_names)

    @cached_property
    def loras(self) -> tuple[Tensors, ...]:
        """The tensors of the tasks that left a LoRA."""
        return tuple(filter(has_lora, self.task_tensors))

    @cached_property
    def named_classes(self) -> frozenset[str]:
        """Those that were added by name. They may have got images since."""
        named_tasks = (entry.task for entry in self.finished if BY_NAME in entry.tensors)
        return frozenset(classes_of(named_tasks))

    @property
    def mixes_names(self) -> bool:
        """Whether names join the classifier, which they do from the first class that is added by name."""
        return self.classifier is not None and any(BY_NAME in tensors for tensors in self.task_tensors)

    @property
    def task_names(self) -> list[str]:
        return [entry.task.name for entry in self.finished]

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return tuple(classes_of(self.tasks))

    @property
    def undone_tasks(self) -> int:
        return sum(change.startswith("undo ") for change in self.history)

    def recording(self, change: str, details: bytes) -> Self:
        """With one more entry in `history`."""
        digest = hashlib.sha256(details).hexdigest()[:16]
        return replace(self, history=(*self.history, f"{change} {digest}"))

    def after(self, before: "ModelState", finished: FinishedTask) -> Self:
        """With `finished` as its last task, which undoing takes back to `before`."""
        # An empty state need not be kept, since it can be made again.
        previous = Lazy.of(replace(before, previous=None)) if before.finished else None
        return replace(self, finished=(*before.finished, finished), previous=previous)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
