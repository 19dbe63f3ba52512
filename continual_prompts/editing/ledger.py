"""Adding images to a Gaussian model and taking them out, with no training and no other images."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..classifiers.gaussian import GaussianClassifier, Term
from ..classifiers.moments import Moments
from ..data.names import RETIRED
from ..methods.base import Method
from ..state import known_images
from ..state.kinds import today
from ..state.model_state import ORIGIN, FinishedTask, ModelState
from ..state.task import Task, classes_of, ids_of
from ..utils.lazy import Lazy
from ..utils.tensors import Tensors
from .classes import regrouped_state, scrubbed


@dataclass
class _Entry:
    task: Task
    tensors: Tensors
    known: Tensors
    origin: int | None
    terms: list[Term]  # one for each pass of the classifier; none for a task without classes

    @classmethod
    def without_examples(cls, known: Tensors, features: Sequence[Tensor], origin: int | None) -> Self:
        """An entry for examples of these shapes, which holds none yet."""
        task = Task(name="examples", class_names=(), images=0, kind="examples")
        tensors = {} if origin is None else {ORIGIN: torch.tensor(origin)}
        no_images = {name: column[:0] for name, column in known.items()}
        terms = [Term.of(Moments.of(own[:0], task.class_ids, 0), task.class_ids) for own in features]
        return cls(task, tensors, no_images, origin, terms)

    def retire(self, names: Collection[str]) -> None:
        is_retired = torch.tensor([name in names for name in self.task.class_names], dtype=torch.bool)
        if not is_retired.any():
            return
        class_names = tuple(RETIRED if name in names else name for name in self.task.class_names)
        self.task = replace(self.task, class_names=class_names)
        self.known = known_images.where(self.known, ~is_retired[self.known["labels"]])
        if self.task.kind == "examples":
            self.task = replace(self.task, images=len(self.known["labels"]))
        self.terms = [term.holding(term.moments.get().without(is_retired)) for term in self.terms]

    @property
    def counts(self) -> Counter[str]:
        return Counter(self.task.class_names[place] for place in self.known["labels"].tolist())


class Ledger:
    """A working copy of a model's entries, each with its images and its terms. `close` solves the classifier once.

    Features come as a sequence, with [images, size] for each pass of the classifier.
    """

    def __init__(self, state: ModelState, method: Method[Any]) -> None:
        assert state.classifier is not None
        self._state = state
        self._method = method
        self._reduced: set[str] = set()  # the classes that have lost images
        self._passes = [one for one in state.classifier.passes if isinstance(one, GaussianClassifier)]
        self._whitenings = [one.gaussians.whitening for one in self._passes]
        self._method_state = state  # whose `shared` and `training` the method goes on with
        self._previous = state.previous.get() if state.previous else None
        terms = zip(*(one.terms for one in self._passes), strict=True)
        self._entries = [
            _Entry(
                one.task,
                one.tensors,
                one.known_images.get(),
                one.origin,
                [*next(terms)] if one.task.class_names else [],
            )
            for one in state.finished
        ]

    def take_out(self, position: int, rows: Tensor, features: Sequence[Tensor]) -> None:
        """Subtract some of an entry's images, whose `features` are as the entry has them."""
        entry = self._entries[position]
        labels = entry.known["labels"][rows].long()
        entry.terms = [
            term.holding(term.moments.get().less(F.normalize(own), labels, whitening))
            for term, own, whitening in zip(entry.terms, features, self._whitenings, strict=True)
        ]
        is_reduced = labels.bincount(minlength=len(entry.task.class_names)) > 0
        entry.tensors = scrubbed(
            entry.tensors, self._method, is_reduced, F.normalize(entry.terms[0].moments.get().means)
        )
        self._reduced.update(entry.task.class_names[label] for label in labels.tolist())
        keep = torch.ones_like(entry.known["labels"], dtype=torch.bool).index_fill(0, rows, False)
        entry.known = known_images.where(entry.known, keep)
        entry.task = replace(entry.task, images=entry.task.images - len(rows))

    def add(self, class_names: Sequence[str], known: Tensors, features: Sequence[Tensor], origin: int | None) -> None:
        """Add examples, whose labels in `known` index `class_names`. They go if the task `origin` does."""
        since_last_task = self._entries[self._last("task") + 1 :]
        examples = (one for one in since_last_task if (one.task.kind, one.origin) == ("examples", origin))
        entry = next((one for one in examples if one.known.keys() == known.keys()), None)  # format 2 has fewer hashes
        if entry is None:
            entry = _Entry.without_examples(known, features, origin)
            self._entries.append(entry)
        rows = (*entry.task.class_names, *(name for name in class_names if name not in entry.task.class_names))
        labels = ids_of(class_names, rows)[known["labels"]]
        entry.terms = [
            term.holding(term.moments.get().plus(F.normalize(own), labels, whitening))
            for term, own, whitening in zip(entry.terms, features, self._whitenings, strict=True)
        ]
        known = known | {"labels": labels.int()}
        entry.known = {name: torch.cat([entry.known[name], column]) for name, column in known.items()}
        entry.task = replace(entry.task, class_names=rows, images=entry.task.images + len(labels), date=today())

    def remove(self, position: int) -> None:
        """Take out a task's images, and the classes that it alone taught. What it did to the features stays."""
        entry = self._entries[position]
        self._reduced.update(entry.task.class_names)
        self._empty(position)
        entry.task = replace(entry.task, images=0, kind="removed")

    def undo(self) -> None:
        """Take back the last task with its change to the features, and any removed tasks that this leaves last."""
        position = self._last("task")
        if self._previous is None:
            self._reduced.update(self._entries[position].task.class_names)
        self._method_state = self._previous or self._state
        self._previous = None
        self._empty(position)
        self._roll_back(position)
        while self._last("removed") > self._last("task"):
            self._roll_back(self._last("removed"))

    def close(self) -> ModelState:
        """The new state, which may have no class left. A class goes with its last image, unless it has a name."""
        state = self._state
        counts = sum((entry.counts for entry in self._entries), Counter[str]())
        named = ModelState(self._finished()).named_classes
        self._retire(set(state.class_names).difference(counts, named))
        self._entries = [one for one in self._entries if one.task.kind != "examples" or len(one.known["labels"])]
        finished = self._finished()
        closed = self._with_entries(self._method_state, finished)

        assert state.classifier is not None
        with_terms = [(entry, one.task) for entry, one in zip(self._entries, finished, strict=True) if entry.terms]
        passes = [
            classifier.of_terms([entry.terms[place]._replace(class_ids=task.class_ids) for entry, task in with_terms])
            for place, classifier in enumerate(self._passes)
        ]
        classifier = state.classifier.with_passes(passes, ids_of(state.class_names, closed.class_names))
        classifier = replace(classifier, query_task=state.query_task_of(len(closed.tasks)))
        previous = self._kept_step_back(finished)
        return replace(closed, classifier=classifier, previous=previous).continuing(state)

    def _finished(self) -> tuple[FinishedTask, ...]:
        tasks = Task.numbered(entry.task for entry in self._entries)
        pairs = zip(tasks, self._entries, strict=True)
        return tuple(
            FinishedTask(task, scrubbed(entry.tensors, self._method, task.class_ids < 0), Lazy.of(entry.known))
            for task, entry in pairs
        )

    def _with_entries(self, state: ModelState, finished: tuple[FinishedTask, ...]) -> ModelState:
        """The method's part of `state`, for the classes of `finished`. It drops its rows of those that lost images."""
        edited = ModelState(finished, state.shared, state.training)
        destinations = ids_of(
            (RETIRED if name in self._reduced else name for name in state.class_names), edited.class_names
        )
        if torch.equal(destinations, torch.arange(len(destinations))):
            return edited
        return regrouped_state(self._method, edited, destinations)

    def _kept_step_back(self, finished: tuple[FinishedTask, ...]) -> Lazy[ModelState] | None:
        """The method's state before the last task. Its classifier would still hold the images that were taken out."""
        if self._previous is None:
            return None
        earlier = tuple(replace(one, known_images=Lazy(dict)) for one in finished[: self._last("task")])
        return Lazy.of(self._with_entries(self._previous, earlier))

    def _last(self, kind: str) -> int:
        return max((place for place, entry in enumerate(self._entries) if entry.task.kind == kind), default=-1)

    def _empty(self, position: int) -> None:
        """Take out a task's images, also those that were relabelled since, and the classes that it alone taught.

        Later examples go with such a class, unless some are another task's images, which would be lost to that task.
        """
        entry = self._entries[position]
        classes = set(entry.task.class_names)
        if not classes:
            return
        for one in self._entries:
            if one.origin == entry.origin:
                one.retire(one.task.class_names)
        earlier = [one.task for one in self._entries[:position]]
        later_tasks = [one.task for one in self._entries[position:] if one.task.kind == "task"]
        relabelled_to = [name for one in self._entries[position:] if one.origin is not None for name in one.counts]
        self._retire(classes.difference(classes_of([*earlier, *later_tasks]), relabelled_to))

    def _retire(self, names: Collection[str]) -> None:
        for entry in self._entries:
            entry.retire(set(names) - {RETIRED})

    def _roll_back(self, position: int) -> None:
        """Drop an entry that only examples follow. They move back into the features from before it."""
        dropped = self._entries.pop(position)
        if drift := dropped.terms and dropped.terms[0].drift.get():
            for entry in self._entries[position:]:
                entry.terms = [term.holding(term.moments.get().moved(drift.inverse())) for term in entry.terms]


def require_editable(method: Method[Any], action: str, way_out: str = "") -> None:
    if not method.state.is_editable:
        raise ValueError(
            f'This model\'s classifier, "{method.config.classifier}", cannot {action}. '
            f'Only a model that was created with classifier="gaussian" can. {way_out}'.strip()
        )


@contextmanager
def editing(method: Method[Any]) -> Iterator[Ledger]:
    """A ledger of the method's state. What is stored must not depend on the precision that the caller is in."""
    device = method.backbone.device.type
    with torch.inference_mode(False), torch.autocast(device, enabled=False), torch.autocast("cpu", enabled=False):
        yield Ledger(method.state, method)
