"""Renaming, merging and retiring classes. Each edit returns a new state."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..data.names import RETIRED, clean_name, refuse_lookalikes
from ..utils.lazy import Lazy
from ..utils.settings import refuse_unknown
from .known_images import without_retired
from .model_state import FinishedTask, ModelState
from .task import Task, ids_of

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
    is_mere_renaming = len(edited.class_names) == len(state.class_names)
    change = "retire" if new_name == RETIRED else "rename"
    return edited.recording(change, repr((name, new_name)).encode(), keeps_scores=is_mere_renaming)


@torch.inference_mode(False)  # a method may retrain its classifier
@torch.autocast("cpu", enabled=False)  # what is stored must not depend on the caller's precision
def _relabelled(state: ModelState, old: str, new: str, regroup: Regroup) -> ModelState:
    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(new if name == old else name for name in names)

    tasks = Task.numbered(replace(task, class_names=renamed(task.class_names)) for task in state.entries)
    finished = []
    for earlier, task in zip(state.finished, tasks, strict=True):
        known_images = without_retired(earlier.known_images.get(), task.class_ids)
        finished.append(FinishedTask(task, earlier.tensors, Lazy.of(known_images)))
    edited = replace(state, finished=tuple(finished))
    if len(edited.class_names) == len(state.class_names):
        return edited

    destinations = ids_of(renamed(state.class_names), edited.class_names)
    classifier = state.classifier and state.classifier.regrouped(destinations)
    return replace(regroup(edited, destinations), classifier=classifier)
