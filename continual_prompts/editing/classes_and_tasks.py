"""Renaming, merging and retiring classes, and taking tasks back."""

import logging
from dataclasses import replace
from typing import Any

import torch

from ..data.names import RETIRED, clean_name, refuse_lookalikes
from ..methods.base import Method
from ..state.model_state import ModelState
from ..state.task import ids_of
from ..utils.devices import full_precision
from ..utils.lazy import Lazy
from ..utils.settings import refuse_unknown
from .ledger import editing, regrouped_state, renumbered, require_editable

logger = logging.getLogger(__name__)


def relabel(method: Method[Any], name: str, new_name: str) -> ModelState:
    """With the class `name` called `new_name`: a new name, another class or `RETIRED`."""
    state = method.state
    name = clean_name(name)
    refuse_unknown("class", [name], state.class_names)
    others = [other for other in state.class_names if other != name]
    if new_name != RETIRED:
        refuse_lookalikes([new_name], known=others)
    elif not others:
        raise ValueError(f"{name!r} is the model's only class, so it cannot be retired.")

    with torch.inference_mode(False), full_precision(method.backbone.device):  # a method may retrain its classifier
        edited = _relabelled(state, {name: new_name}, method)
        if state.previous:  # so that undoing the last task keeps this edit
            edited = replace(edited, previous=Lazy.of(_relabelled(state.previous.get(), {name: new_name}, method)))
    if new_name in others:
        way_back = "load a copy of the model from before this change"
        if state.is_editable:
            way_back = f"give its images the label {name!r} again, with `correct` or add_examples"
        logger.warning("Merged %r into %r. Undo does not part them; for that, %s.", name, new_name, way_back)
    change = "retire" if new_name == RETIRED else "rename"
    return edited.recording(change, repr((name, new_name)).encode(), keeps_scores=True)  # or it is stale already


def without_task(method: Method[Any], name: str, empty_state: ModelState) -> ModelState:
    before = method.state
    name = clean_name(name)
    refuse_unknown("task", [name], before.task_names)
    if name == before.task_names[-1]:
        return without_last_task(method, empty_state)
    require_editable(method, "remove a task other than the last")
    position = next(place for place, task in enumerate(before.entries) if (task.name, task.kind) == (name, "task"))
    with editing(method) as ledger:
        ledger.remove(position)
        after = ledger.close()
    if not after.class_names:
        raise ValueError(f"Without {name} the model would have no class. To empty it, undo its tasks.")
    _say_examples_went(before, after, name)
    return after.recording("remove", name.encode())


def without_last_task(method: Method[Any], empty_state: ModelState) -> ModelState:
    before = method.state
    if not before.task_names:
        raise ValueError("This model has no task to undo.")
    previous = before.previous.get() if before.previous else None
    if len(before.task_names) == 1:
        after = empty_state
    elif previous and (previous.classifier is None) == (before.classifier is None):  # it is whole, so this is exact
        after = previous
    else:
        if not before.is_editable:
            raise ValueError(
                f"{before.task_names[-1]} cannot be undone: this model keeps only one step back, now used. "
                'Only a model that was created with classifier="gaussian" can go further.'
            )
        with editing(method) as ledger:
            ledger.undo()
            after = ledger.close()
    _say_examples_went(before, after, before.task_names[-1])
    undone = after.continuing(before).recording("undo", b"", keeps_scores=True)
    if after is empty_state:
        return replace(undone, acceptance=None)
    if after is previous and not before.entries[-1].class_names:  # the task had changed nothing
        return undone
    if after is previous and after.acceptance:
        return replace(undone, acceptance=after.acceptance)
    return undone.with_stale_threshold()


def _relabelled(state: ModelState, new_names: dict[str, str], method: Method[Any]) -> ModelState:
    edited = replace(state, finished=renumbered([entry.renamed(new_names) for entry in state.finished], method))
    if len(edited.class_names) == len(state.class_names):
        return edited
    destinations = ids_of((new_names.get(name, name) for name in state.class_names), edited.class_names)
    classifier = state.classifier and state.classifier.regrouped(destinations)
    return replace(regrouped_state(method, edited, destinations), classifier=classifier).with_stale_threshold()


def _say_examples_went(before: ModelState, after: ModelState, task_name: str) -> None:
    def examples(state: ModelState) -> int:
        return sum(task.images for task in state.entries if task.kind == "examples")

    if gone := examples(before) - examples(after):
        logger.warning("%d example(s) went with %s, since they were its images or of its classes.", gone, task_name)
