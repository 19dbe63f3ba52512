"""Renaming, merging and retiring classes, and undoing a task. Each edit returns a new state."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..data.names import RETIRED, clean_name, refuse_lookalikes
from ..utils.lazy import Lazy
from ..utils.settings import refuse_unknown
from .known_images import without_retired
from .model_state import FinishedTask, ModelState
from .task import Task, ids_by_name

# Moves the rows that a method keeps for each class: class i goes to `destinations[i]`, or away at -1.
Regroup = Callable[[ModelState, Tensor], ModelState]


def relabel(state: ModelState, name: str, new_name: str, regroup: Regroup) -> ModelState:
    """With the class `name` called `new_name`: a new name, another class or `RETIRED`. Task tensors stay."""
    name = clean_name(name)
    refuse_unknown("class", [name], state.class_names)
    others = [other for other in state.class_names if other != name]
    if new_name != RETIRED:
        refuse_lookalikes([*others, new_name])
    elif not others:
        raise ValueError(f"{name!r} is the model's only class, so it cannot be retired.")

    edited = _relabelled(state, name, new_name, regroup)
    if state.previous:  # so that undoing the last task keeps this edit
        previous = _relabelled(state.previous.get(), name, new_name, regroup)
        edited = replace(edited, previous=Lazy.of(previous))
    return edited.recording("retire" if new_name == RETIRED else "rename", repr((name, new_name)).encode())


def undo(state: ModelState, empty: ModelState) -> ModelState:
    """As before the last task. `empty` is the model's state before its first."""
    if not state.finished:
        raise ValueError("This model has no task to undo.")
    if state.previous is None and len(state.finished) > 1:
        raise ValueError(f"{state.task_names[-1]} cannot be undone: a model keeps only one step back, now used.")
    previous = state.previous.get() if state.previous else empty
    return replace(previous, history=state.history, steps_taken=state.steps_taken).recording("undo", b"")


@torch.inference_mode(False)  # a method may retrain its classifier
@torch.autocast("cpu", enabled=False)  # what is stored must not depend on the caller's precision
def _relabelled(state: ModelState, old: str, new: str, regroup: Regroup) -> ModelState:
    def renamed(names: tuple[str, ...]) -> list[str]:
        return [new if name == old else name for name in names]

    tasks = Task.in_order((one.task.name, renamed(one.task.class_names), one.task.images) for one in state.finished)
    finished = []
    for earlier, task in zip(state.finished, tasks, strict=True):
        known_images = without_retired(earlier.known_images.get(), task.class_ids)
        finished.append(FinishedTask(task, earlier.tensors, Lazy.of(known_images)))
    edited = replace(state, finished=tuple(finished))
    if len(edited.class_names) == len(state.class_names):
        return edited

    ids = ids_by_name(edited.class_names)
    destinations = torch.tensor([ids[name] for name in renamed(state.class_names)])
    classifier = state.classifier and state.classifier.regrouped(destinations)
    return replace(regroup(edited, destinations), classifier=classifier)
