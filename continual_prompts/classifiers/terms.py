"""The Gaussian classifier is a sum of terms, one for each task."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from torch import Tensor

from ..utils.lazy import Lazy
from ..utils.tensors import Tensors, from_group, into_group
from .drift import Drift
from .moments import Moments


class Term(NamedTuple):
    """One task's part of the classifier."""

    moments: Lazy[Moments]  # with a row for each of the task's classes, in the features as the task left them
    drift: Lazy[Drift | None]  # from the features before the task to those after it
    class_ids: Tensor

    @classmethod
    def of(cls, moments: Moments, class_ids: Tensor, drift: Drift | None = None) -> Self:
        return cls(Lazy.of(moments), Lazy.of(drift), class_ids)

    @classmethod
    def restored(cls, saved: Lazy[Tensors], name: str, class_ids: Tensor) -> Self:
        def drift(tensors: Tensors) -> Drift | None:
            parts = from_group("drift", tensors)
            return Drift(**parts) if parts else None

        return cls(saved.map(lambda tensors: Moments(**from_group(name, tensors))), saved.map(drift), class_ids)

    def holding(self, moments: Moments) -> Self:
        return self._replace(moments=Lazy.of(moments))

    def tensors(self, name: str) -> Tensors:
        drift = self.drift.get()
        return into_group(name, self.moments.get().tensors()) | into_group("drift", drift._asdict() if drift else {})


def in_newest_features(terms: Sequence[Term], drift: Drift | None = None) -> list[tuple[Moments, Tensor]]:
    """Each term's moments and class ids, after the drifts of all later terms and then a last `drift`."""
    moved = []
    for term in reversed(terms):
        moments = term.moments.get()
        moved.append((moments.moved(drift) if drift else moments, term.class_ids))
        if own_drift := term.drift.get():
            drift = own_drift.then(drift) if drift else own_drift
    return moved[::-1]
