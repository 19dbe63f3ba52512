"""Taking tasks back."""

import logging
from dataclasses import replace
from typing import Any

from ..data.names import clean_name
from ..methods.base import Method
from ..state.model_state import ModelState
from ..utils.settings import refuse_unknown
from .ledger import editing, require_editable

logger = logging.getLogger(__name__)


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
    return (
        replace(undone, acceptance=after.acceptance)
        if after is previous and after.acceptance
        else undone.with_stale_threshold()
    )


def _say_examples_went(before: ModelState, after: ModelState, task_name: str) -> None:
    def examples(state: ModelState) -> int:
        return sum(task.images for task in state.entries if task.kind == "examples")

    if gone := examples(before) - examples(after):
        logger.warning("%d example(s) went with %s, since they were its images or of its classes.", gone, task_name)
