"""Renaming, merging and retiring classes. Each edit returns a new state."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..data.names import RETIRED, clean_name, refuse_lookalikes
from ..methods.base import Method, showing, written_state
from ..state.known_images import without_retired
from ..state.model_state import FinishedTask, ModelState
from ..state.task import Task, ids_of
from ..utils.lazy import Lazy
from ..utils.settings import refuse_unknown
from ..utils.tensors import Tensors

NAME_ROWS = ("tokens", "text_features")  # the task tensors that hold the classes' names


def regrouped_state(method: Method[Any], state: ModelState, destinations: Tensor) -> ModelState:
    """`state`, after the method has moved its rows of class i to `destinations[i]`, or away at -1."""
    method = showing(method, state)
    method.regroup(destinations)
    return written_state(method)


def scrubbed(tensors: Tensors, method: Method[Any], changed: Tensor, means: Tensor | None = None) -> Tensors:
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


def relabel(state: ModelState, name: str, new_name: str, method: Method[Any]) -> ModelState:
    """With the class `name` called `new_name`: a new name, another class or `RETIRED`."""
    name = clean_name(name)
    refuse_unknown("class", [name], state.class_names)
    others = [other for other in state.class_names if other != name]
    if new_name != RETIRED:
        refuse_lookalikes([new_name], known=others)
    elif not others:
        raise ValueError(f"{name!r} is the model's only class, so it cannot be retired.")

    edited = _relabelled(state, name, new_name, method)
    if state.previous:  # so that undoing the last task keeps this edit
        previous = _relabelled(state.previous.get(), name, new_name, method)
        edited = replace(edited, previous=Lazy.of(previous))
    is_mere_renaming = len(edited.class_names) == len(state.class_names)
    change = "retire" if new_name == RETIRED else "rename"
    return edited.recording(change, repr((name, new_name)).encode(), keeps_scores=is_mere_renaming)


@torch.inference_mode(False)  # a method may retrain its classifier
@torch.autocast("cpu", enabled=False)  # what is stored must not depend on the caller's precision
def _relabelled(state: ModelState, old: str, new: str, method: Method[Any]) -> ModelState:
    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(new if name == old else name for name in names)

    tasks = Task.numbered(replace(task, class_names=renamed(task.class_names)) for task in state.entries)
    finished = []
    for earlier, task in zip(state.finished, tasks, strict=True):
        known_images = without_retired(earlier.known_images.get(), task.class_ids)
        tensors = scrubbed(earlier.tensors, method, task.class_ids < 0)
        finished.append(FinishedTask(task, tensors, Lazy.of(known_images)))
    edited = replace(state, finished=tuple(finished))
    if len(edited.class_names) == len(state.class_names):
        return edited

    destinations = ids_of(renamed(state.class_names), edited.class_names)
    classifier = state.classifier and state.classifier.regrouped(destinations)
    return replace(regrouped_state(method, edited, destinations), classifier=classifier).with_stale_threshold()
