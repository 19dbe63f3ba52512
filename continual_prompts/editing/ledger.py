"""Adding images to a Gaussian model and taking them out, with no training and no other images."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..classifiers.gaussian import GaussianClassifier, Term
from ..classifiers.moments import Moments
from ..classifiers.scaled import ScaledClassifier
from ..data.names import RETIRED
from ..methods.base import Method, showing, written_state
from ..state.kinds import today
from ..state.model_state import CARRIED, ORIGIN, FinishedTask, ModelState
from ..state.task import Task, classes_of, ids_of
from ..utils.devices import full_precision
from ..utils.lazy import Lazy
from ..utils.tensors import Tensors

NAME_ROWS = ("tokens", "text_features")  # the task tensors that hold the classes' names


@dataclass(frozen=True)
class Entry(FinishedTask):
    """A task, or the examples that followed one, with its part of the classifier."""

    terms: list[Term]  # one for each of the classifier's `all_passes`; none for a task without classes

    @classmethod
    def without_examples(cls, known: Tensors, features: Sequence[Tensor], origin: int | None) -> Self:
        """An entry for examples of these shapes, which holds none yet."""
        task = Task(name="examples", class_names=(), images=0, kind="examples")
        tensors = {} if origin is None else {ORIGIN: torch.tensor(origin)}
        terms = [Term.of(Moments.of(own[:0], task.class_ids, 0), task.class_ids) for own in features]
        return cls(task, tensors, Lazy.of({name: column[:0] for name, column in known.items()}), terms)

    def without(self, names: Collection[str]) -> Self:
        is_retired = torch.tensor([name in names for name in self.task.class_names], dtype=torch.bool)
        if not is_retired.any():
            return self
        entry = self.renamed(dict.fromkeys(names, RETIRED))
        images = len(entry.known["labels"]) if self.task.kind == "examples" else self.task.images
        terms = [term.holding(term.moments.get().without(is_retired)) for term in self.terms]
        return replace(entry, task=replace(entry.task, images=images), terms=terms)

    def counting_only(self, keep: Tensor) -> Self:
        """With the images in the mask `keep`, where the others cannot be subtracted. A class's mean stays as it is."""
        entry = self.with_images(keep)
        counts = entry.known["labels"].bincount(minlength=len(self.task.class_names))
        terms = []
        for term in self.terms:
            moments = term.moments.get()
            terms.append(term.holding(moments._replace(counts=moments.counts.minimum(counts)).without(counts == 0)))
        is_exact = not counts[self.known["labels"][~keep]].any()  # only whole classes went
        tensors = self.tensors if is_exact else self.tensors | {CARRIED: torch.tensor(True)}
        return replace(entry, tensors=tensors, terms=terms)

    @property
    def classes_with_images(self) -> list[str]:
        return [self.task.class_names[place] for place in self.known["labels"].unique().tolist()]


def entries_of(state: ModelState) -> list[Entry]:
    assert state.classifier is not None
    passes = (one for one in state.classifier.all_passes if isinstance(one, GaussianClassifier))
    terms = zip(*(one.terms for one in passes), strict=True)
    return [
        Entry(one.task, one.tensors, one.known_images, [*next(terms)] if one.task.class_names else [])
        for one in state.finished
    ]


class Ledger:
    """A working copy of a model's entries, each with its images and its terms. `close` solves the classifier once.

    Features come as a sequence, with [images, size] for each pass of the classifier.
    """

    def __init__(self, method: Method[Any]) -> None:
        self.method = method
        state = method.state
        assert state.classifier is not None
        self._reduced: set[str] = set()  # the classes that have lost images
        self._passes = [one for one in state.classifier.all_passes if isinstance(one, GaussianClassifier)]
        self._method_state = state  # whose `shared` and `training` the method goes on with
        self._previous = state.previous.get() if state.previous else None
        self._entries = entries_of(state)

    def take_out(self, position: int, rows: Tensor, features: Sequence[Tensor]) -> None:
        """Subtract some of an entry's images, whose `features` are as the entry has them."""
        entry = self._entries[position]
        labels = entry.known["labels"][rows].long()
        keep = torch.ones_like(entry.known["labels"], dtype=torch.bool).index_fill(0, rows, False)
        if CARRIED in entry.tensors:  # it holds only estimates of its images, whose error subtracting would amplify
            terms = entry.counting_only(keep).terms
        else:
            terms = self._changed(entry.terms, Moments.less, features, labels)
        is_reduced = labels.bincount(minlength=len(entry.task.class_names)) > 0
        tensors = _scrubbed(entry.tensors, self.method, is_reduced, F.normalize(terms[0].moments.get().means))
        self._reduced.update(entry.task.class_names[label] for label in labels.tolist())
        entry = entry.with_images(keep)
        task = replace(entry.task, images=entry.task.images - len(rows))
        self._entries[position] = Entry(task, tensors, entry.known_images, terms)

    def add(self, class_names: Sequence[str], known: Tensors, features: Sequence[Tensor], origin: int | None) -> None:
        """Add examples, whose labels in `known` index `class_names`. They go if the task `origin` does."""
        wanted = ("examples", origin, known.keys(), False)  # format 2 has fewer hashes
        fits = [
            (one.task.kind, one.origin, one.known.keys(), CARRIED in one.tensors) == wanted for one in self._entries
        ]
        position = [*fits, True].index(True, self._last("task") + 1)  # one since the last task, or else a new one
        if position == len(self._entries):
            self._entries.append(Entry.without_examples(known, features, origin))
        entry = self._entries[position]
        rows = (*entry.task.class_names, *(name for name in class_names if name not in entry.task.class_names))
        labels = ids_of(class_names, rows)[known["labels"]]
        known = known | {"labels": labels.int()}
        joined = {name: torch.cat([entry.known[name], column]) for name, column in known.items()}
        task = replace(entry.task, class_names=rows, images=entry.task.images + len(labels), date=today())
        terms = self._changed(entry.terms, Moments.plus, features, labels)
        self._entries[position] = Entry(task, entry.tensors, Lazy.of(joined), terms)

    def remove(self, position: int) -> None:
        """Take out a task's images, and the classes that it alone taught. What it did to the features stays."""
        self._reduced.update(self._entries[position].task.class_names)
        self._empty(position)
        entry = self._entries[position]
        self._entries[position] = replace(entry, task=replace(entry.task, images=0, kind="removed"))

    def undo(self) -> None:
        """Take back the last task with its change to the features, and any removed tasks that this leaves last."""
        position = self._last("task")
        if self._previous is None:
            self._reduced.update(self._entries[position].task.class_names)
        self._method_state = self._previous or self.method.state
        self._previous = None
        self._empty(position)
        self._roll_back(position)
        while self._last("removed") > self._last("task"):
            self._roll_back(self._last("removed"))

    def close(self) -> ModelState:
        """The new state, which may have no class left. A class goes with its last image, unless it has a name."""
        state = self.method.state
        with_images = (name for entry in self._entries for name in entry.classes_with_images)
        named = ModelState(tuple(self._entries)).named_classes
        self._retire(set(state.class_names).difference(with_images, named))
        self._entries = [one for one in self._entries if one.task.kind != "examples" or len(one.known["labels"])]
        finished = renumbered(self._entries, self.method)
        closed = self._with_entries(self._method_state, finished)

        assert state.classifier is not None
        passes = solved_passes(state.classifier, self._entries, finished)
        classifier = state.classifier.with_passes(passes, ids_of(state.class_names, closed.class_names))
        classifier = replace(classifier, query_task=state.query_task_of(len(closed.tasks)))
        previous = self._kept_step_back(finished)
        return replace(closed, classifier=classifier, previous=previous).continuing(state)

    def _changed(
        self, terms: list[Term], change: Callable[..., Moments], features: Sequence[Tensor], labels: Tensor
    ) -> list[Term]:
        return [
            term.holding(change(term.moments.get(), F.normalize(own), labels, one.gaussians.whitening))
            for term, own, one in zip(terms, features, self._passes, strict=True)
        ]

    def _with_entries(self, state: ModelState, finished: tuple[FinishedTask, ...]) -> ModelState:
        """The method's part of `state`, for the classes of `finished`. It drops its rows of those that lost images."""
        edited = ModelState(finished, state.shared, state.training)
        destinations = ids_of(
            (RETIRED if name in self._reduced else name for name in state.class_names), edited.class_names
        )
        if torch.equal(destinations, torch.arange(len(destinations))):
            return edited
        return regrouped_state(self.method, edited, destinations)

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
        self._entries = [
            one.without(one.task.class_names) if one.origin == entry.origin else one for one in self._entries
        ]
        earlier = [one.task for one in self._entries[:position]]
        later_tasks = [one.task for one in self._entries[position:] if one.task.kind == "task"]
        moved = [one for one in self._entries[position:] if one.origin is not None]
        relabelled_to = [name for one in moved for name in one.classes_with_images]
        self._retire(classes.difference(classes_of([*earlier, *later_tasks]), relabelled_to))

    def _retire(self, names: set[str]) -> None:
        self._entries = [entry.without(names - {RETIRED}) for entry in self._entries]

    def _roll_back(self, position: int) -> None:
        """Drop an entry that only examples follow. They move back into the features from before it."""
        dropped = self._entries.pop(position)
        if ways_back := [drift.inverse() for term in dropped.terms if (drift := term.drift.get())]:
            for place, entry in enumerate(self._entries[position:], position):
                pairs = zip(entry.terms, ways_back, strict=False)  # an entry without classes has no terms
                terms = [term.holding(term.moments.get().moved(back)) for term, back in pairs]
                self._entries[place] = replace(entry, terms=terms)


def solved_passes(
    classifier: ScaledClassifier, entries: Sequence[Entry], finished: Sequence[FinishedTask]
) -> list[GaussianClassifier]:
    """Its `all_passes`, each from the entries' terms. `finished` are the entries once they are `renumbered`."""
    with_terms = [(entry, one.task) for entry, one in zip(entries, finished, strict=True) if entry.terms]
    return [
        one.of_terms([entry.terms[place]._replace(class_ids=task.class_ids) for entry, task in with_terms])
        for place, one in enumerate(classifier.all_passes)
        if isinstance(one, GaussianClassifier)
    ]


def require_editable(method: Method[Any], action: str, way_out: str = "") -> None:
    if not method.state.is_editable:
        raise ValueError(
            f'This model\'s classifier, "{method.config.classifier}", cannot {action}. '
            f'Only a model that was created with classifier="gaussian" can. {way_out}'.strip()
        )


@contextmanager
def editing(method: Method[Any]) -> Iterator[Ledger]:
    with torch.inference_mode(False), full_precision(method.backbone.device):  # a method may retrain its classifier
        yield Ledger(method)


def renumbered(entries: Sequence[FinishedTask], method: Method[Any]) -> tuple[FinishedTask, ...]:
    """After their classes have changed. They keep no rows of those that were retired."""
    return tuple(
        FinishedTask(task, _scrubbed(entry.tensors, method, task.class_ids < 0), entry.known_images)
        for task, entry in zip(Task.numbered(entry.task for entry in entries), entries, strict=True)
    )


def regrouped_state(method: Method[Any], state: ModelState, destinations: Tensor) -> ModelState:
    """`state`, after the method has moved its rows of class i to `destinations[i]`, or away at -1."""
    method = showing(method, state)
    method.regroup(destinations)
    return written_state(method)


def _scrubbed(tensors: Tensors, method: Method[Any], changed: Tensor, means: Tensor | None = None) -> Tensors:
    """A task's `tensors`, without the `feature_rows` of its classes in the mask `changed`.

    Classes that live on have `means`, which take the rows' place if they fit. The others lose their `NAME_ROWS` too.
    A row for the whole task goes with the last class.
    """
    if not changed.any():
        return tensors
    replaced = {}
    for name in tensors.keys() & {*method.feature_rows, *(NAME_ROWS if means is None else ())}:
        rows = tensors[name]
        is_gone = changed.unsqueeze(1) if len(rows) == len(changed) else changed.all()
        replaced[name] = torch.where(is_gone, means if means is not None and means.shape == rows.shape else 0, rows)
    return tensors | replaced if replaced else tensors
