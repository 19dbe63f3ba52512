"""A new model's state, from entries that other models learned."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..classifiers import scales
from ..classifiers.gaussian import GaussianClassifier
from ..editing.ledger import Entry, renumbered
from ..learning.modes import mode_for
from ..methods.base import Method
from ..state.model_state import ADAPTED, ModelState
from ..state.task import ids_of
from ..utils.tensors import Tensors


def assembled(method: Method[Any], entries: Sequence[Entry], adaptation: Tensors) -> ModelState:
    """The `entries`, whose terms are all in the features that `adaptation` makes. Its scales are still to be fitted.

    The first task holds the `adaptation`, so the others can be undone as if they had left the features as they were.
    """
    first, *others = entries
    finished = renumbered([replace(first, tensors=first.tensors | adaptation), *others], method)
    pairs = zip(entries, finished, strict=True)
    terms = [term._replace(class_ids=one.task.class_ids) for entry, one in pairs for term in entry.terms]
    empty = mode_for(method).empty_state.classifier
    assert empty is not None and isinstance(empty.main, GaussianClassifier)
    classifier = replace(empty, passes=(empty.main.of_terms(terms),), query_task=0 if ADAPTED in adaptation else None)
    return ModelState(finished, classifier=classifier)


def completed(
    state: ModelState, witnesses: Sequence[ModelState], sources: Sequence[ModelState], change: str
) -> ModelState:
    """With a history of its own, and the strictest threshold of its `sources`, which is now stale.

    Its scales are fitted to the evidence of the `witnesses`, in which a row that they share counts once.
    """
    rows: dict[bytes, torch.Tensor] = {}
    for witness in witnesses:
        assert witness.classifier is not None
        evidence = scales.regrouped(witness.classifier.evidence.get(), ids_of(witness.class_names, state.class_names))
        rows |= {row.numpy().tobytes(): row for row in evidence}
    classifier = state.classifier
    assert classifier is not None
    acceptances = [source.acceptance for source in sources if source.acceptance]
    details = repr([source.history for source in sources]).encode() + classifier.main.class_means().numpy().tobytes()
    state = replace(
        state,
        classifier=classifier.refitted(classifier.passes, torch.vstack([scales.no_evidence(), *rows.values()])),
        acceptance=max(acceptances, key=lambda one: one.score, default=None),
        steps_taken=max(source.steps_taken for source in sources),
    ).recording(change, details)
    corrections = {change: None for source in sources for change in source.corrections}  # for combining it again
    return replace(state, history=(*state.history, *corrections))
