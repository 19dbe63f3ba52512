"""Everything that a model has learned, as one value."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..backbones.lora import has_lora, joined_lora
from ..classifiers.scaled import ScaledClassifier
from ..data.names import RETIRED, refuse_lookalikes, refuse_respellings
from ..utils.lazy import Lazy
from ..utils.tensors import Tensors, outside_group
from .acceptance import Acceptance
from .task import Task, classes_of

BY_NAME = "by_name"  # marks the tensors of a task that had names, and no images
DATA_DIGEST = "data_digest"  # of a task's images and labels, among its tensors
ORIGIN = "origin"  # of examples that were relabelled: the index of the task that brought their images
ADAPTED = "adapted"  # marks those of a task whose change to the features was kept
CARRIED = "carried"  # marks those of an entry whose statistics are estimates, as a map makes them
SHOWN = "shown"  # of a moved entry: for each of its classes, the unlabelled images that showed it
WELL_SHOWN = 3  # images
WELL_TAUGHT = 12  # labelled images, which outweigh what a move guessed of a class that it hardly saw


@dataclass(frozen=True)
class FinishedTask:
    task: Task
    tensors: Tensors  # what the method's `end_task` returned, and the LoRA
    known_images: Lazy[Tensors]  # their hashes and labels; empty for a task of format 1

    @property
    def origin(self) -> int | None:
        """The index of the task that brought its images. None for examples that came by themselves."""
        if self.task.kind != "examples":
            return self.task.index
        return int(self.tensors[ORIGIN]) if ORIGIN in self.tensors else None

    @property
    def known(self) -> Tensors:
        return self.known_images.get()

    def with_images(self, keep: Tensor) -> Self:
        return replace(self, known_images=Lazy.of({name: column[keep] for name, column in self.known.items()}))

    def renamed(self, new_names: Mapping[str, str]) -> Self:
        """A class that becomes `RETIRED` loses its known images."""
        class_names = tuple(new_names.get(name, name) for name in self.task.class_names)
        is_live = torch.tensor([name != RETIRED for name in class_names], dtype=torch.bool)
        entry = self.with_images(is_live[self.known["labels"]]) if self.known else self
        return replace(entry, task=replace(self.task, class_names=class_names))


@dataclass(frozen=True, eq=False)
class ModelState:
    """Neither it nor its tensors ever change, so a change is one assignment, and going back is keeping the old one.

    Attributes:
        finished: The tasks, and the examples that were added between them, oldest first. All tensors are on the CPU.
        shared: The method's tensors that predicting needs and later tasks replace.
        training: The method's tensors that only further learning needs.
        classifier: None if the method uses its own.
        previous: The state before the last task, while that is known. Only one step back is kept.
            Once images have been added or taken out, only the method's part of it is kept, without a classifier.
        history: The kind and a digest of each change so far, by which a save knows what it may replace.
        steps_taken: By all tasks, so that a tracker's curve goes on where it stopped.
        acceptance: From the last calibration.
        is_inference_only: Whether it was saved without what changing it needs.
        is_compact: Whether it was also rounded as it was loaded, so that it must not be saved.
    """

    finished: tuple[FinishedTask, ...] = ()
    shared: Tensors = field(default_factory=dict)
    training: Lazy[Tensors] = field(default_factory=lambda: Lazy(dict))
    classifier: ScaledClassifier | None = None
    previous: "Lazy[ModelState] | None" = None
    history: tuple[str, ...] = ()
    steps_taken: int = 0
    acceptance: Acceptance | None = None
    is_inference_only: bool = False
    is_compact: bool = False

    @cached_property
    def digest(self) -> str:
        """Of its history."""
        return hashlib.sha256(repr(self.history).encode()).hexdigest()

    @cached_property
    def entries(self) -> tuple[Task, ...]:
        return tuple(entry.task for entry in self.finished)

    @cached_property
    def tasks(self) -> tuple[Task, ...]:
        """Those that methods see."""
        return tuple(task for task in self.entries if task.reaches_methods)

    @cached_property
    def task_tensors(self) -> tuple[Tensors, ...]:
        return tuple(entry.tensors for entry in self.finished if entry.task.reaches_methods)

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
    def barely_shown_classes(self) -> list[str]:
        """Those that were moved with hardly an image to go by, and have got too few since."""
        if not any(SHOWN in entry.tensors for entry in self.finished):
            return []
        shown: Counter[str] = Counter()
        since: Counter[str] = Counter()
        for entry in self.finished:
            names = entry.task.class_names
            if SHOWN in entry.tensors:
                for name, images in zip(names, entry.tensors[SHOWN].tolist(), strict=True):
                    shown[name] = max(shown[name], images)
            elif entry.known:
                since.update(names[row] for row in entry.known["labels"].tolist())
        moved = (name for name in self.class_names if name in shown)
        return [name for name in moved if shown[name] < WELL_SHOWN and since[name] < WELL_TAUGHT]

    @property
    def corrections(self) -> dict[str, int]:
        """Those in its history, each with the number by which its examples name it."""
        return {change: int(change[-15:], 16) for change in self.history if change.startswith("correct ")}

    @property
    def mixes_names(self) -> bool:
        """Whether names join the classifier, which they do from the first class that is added by name."""
        kept = (entry for entry in self.finished if entry.task.kind == "task")
        return self.classifier is not None and any(BY_NAME in entry.tensors for entry in kept)

    @property
    def is_editable(self) -> bool:
        """Whether images and tasks can be put in and taken out one by one."""
        return self.classifier is not None and self.classifier.main.is_editable

    @property
    def task_names(self) -> list[str]:
        return [task.name for task in self.entries if task.kind == "task"]

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return tuple(classes_of(self.entries))

    def refuse_rivals(self, names: Sequence[str], *, by_name: bool = False) -> None:
        """No class that is taught, by images or if `by_name` by that alone, may be another spelling of a known one."""
        refuse_lookalikes(names, known=self.class_names)
        others = [*self.class_names, *names] if by_name else self.named_classes
        refuse_respellings(set(names).difference(self.class_names), others)

    def query_task_of(self, tasks: int) -> int | None:
        """The task under whose prompt the classifier knows the images that came when the model had so many `tasks`."""
        assert self.classifier is not None
        adapted = [index for index, tensors in enumerate(self.task_tensors) if ADAPTED in tensors]
        if not adapted:
            return self.classifier.query_task
        return max((index for index in adapted if index < tasks), default=None)

    def recording(self, change: str, details: bytes, *, keeps_scores: bool = False) -> Self:
        """With one more entry in `history`. A change of the scores makes the calibration stale."""
        digest = hashlib.sha256(details).hexdigest()[:16]
        state = self if keeps_scores else self.with_stale_threshold()
        return replace(state, history=(*self.history, f"{change} {digest}"))

    def with_stale_threshold(self) -> Self:
        return replace(self, acceptance=self.acceptance and replace(self.acceptance, is_stale=True))

    def continuing(self, other: "ModelState") -> Self:
        """With `other`'s history, steps and calibration."""
        return replace(self, history=other.history, steps_taken=other.steps_taken, acceptance=other.acceptance)

    def after(self, before: "ModelState", finished: FinishedTask) -> Self:
        """With `finished` as its last task, which undoing takes back to `before`."""
        # An empty state need not be kept, since it can be made again.
        previous = Lazy.of(replace(before, previous=None)) if before.finished else None
        return replace(self, finished=(*before.finished, finished), previous=previous)

    def compacted(self) -> Self:
        """A copy that only predicts, in the least memory: its LoRAs are one, and its large tensors in float16."""
        lora = {name: matrix.half() for name, matrix in joined_lora(self.loras).items()}
        finished = tuple(
            FinishedTask(entry.task, outside_group("lora", entry.tensors) | ({} if place else lora), Lazy(dict))
            for place, entry in enumerate(self.finished)
        )
        classifier = self.classifier.compacted() if self.classifier and finished else self.classifier
        return replace(
            self,
            finished=finished,
            training=Lazy(dict),
            classifier=classifier,
            previous=None,
            is_inference_only=True,
            is_compact=True,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
