"""A new model's state, from entries that other models learned."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..classifiers import scales
from ..editing.ledger import Entry, renumbered, solved_passes
from ..learning.modes import mode_for
from ..methods.base import Method
from ..state.model_state import ADAPTED, ModelState
from ..state.task import ids_of
from ..utils.tensors import Tensors


def assembled(method: Method[Any], entries: Sequence[Entry], adaptation: Tensors) -> ModelState:
    """The `entries`, whose terms are all in the features that `adaptation` makes. It has no evidence yet.

    The first task holds the `adaptation`, so the others can be undone as if they had left the features as they were.
    """
    first, *others = entries
    finished = renumbered([replace(first, tensors=first.tensors | adaptation), *others], method)
    empty = mode_for(method).empty_state.classifier
    assert empty is not None
    passes = solved_passes(empty, entries, finished)
    classifier = replace(empty.with_passes(passes, ids_of([], [])), query_task=0 if ADAPTED in adaptation else None)
    return ModelState(finished, classifier=classifier)


def completed(
    state: ModelState, witnesses: Sequence[ModelState], sources: Sequence[ModelState], change: str
) -> ModelState:
    """With a history of its own, and the strictest threshold of its `sources`, which is now stale.

    Its scales are fitted to the evidence of the `witnesses`, in which a row that they share counts once.
    """
    assert state.classifier is not None
    by_look = [
        one.refitted(one.passes, _evidence(witnesses, look, state.class_names))
        for look, one in enumerate(state.classifier.by_look)
    ]
    classifier = state.classifier.with_looks(by_look)
    acceptances = [source.acceptance for source in sources if source.acceptance]
    details = repr([source.history for source in sources]).encode() + classifier.main.class_means().numpy().tobytes()
    state = replace(
        state,
        classifier=classifier,
        acceptance=max(acceptances, key=lambda one: one.score, default=None),
        steps_taken=max(source.steps_taken for source in sources),
    ).recording(change, details)
    corrections = {change: None for source in sources for change in source.corrections}  # for combining it again
    return replace(state, history=(*state.history, *corrections))


def _evidence(witnesses: Sequence[ModelState], look: int, class_names: Sequence[str]) -> torch.Tensor:
    rows: dict[bytes, torch.Tensor] = {}
    for witness in witnesses:
        assert witness.classifier is not None
        own = witness.classifier.by_look[look].evidence.get()
        rows |= {row.numpy().tobytes(): row for row in scales.regrouped(own, ids_of(witness.class_names, class_names))}
    return torch.vstack([scales.no_evidence(), *rows.values()])
