"""What a model returns, and what decides whether an answer gets its label."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from ..data.names import clean_name
from ..state.acceptance import STALE
from ..state.task import ids_of
from ..utils.devices import Precision, predicting_in
from ..utils.settings import refuse_unknown
from ..utils.tensors import Tensors
from .predictor import Predictor

logger = logging.getLogger(__name__)


class Prediction(TypedDict):
    """One class for one image, as a plain dictionary.

    Attributes:
        label: The class, or None if the model does not stand by it.
        score: Its softmax, from 0 to 1.
        candidate: Only where `label` is None: the class that was withheld.

    Example:
        ```python
        (best,) = model.predict(["heron.jpg"])[0]
        print(best["label"] or f"perhaps {best['candidate']}")
        ```
    """

    label: str | None
    score: float
    candidate: NotRequired[str]


@dataclass
class ContinualOutput:
    """What calling the model returns.

    Attributes:
        logits: [images, classes], in the order of `class_names`.
        loss: Only if labels were given.
        losses: The named parts of `loss`.

    Example:
        ```python
        model(pixel_values, labels).loss.backward()
        ```
    """

    logits: Tensor
    loss: Tensor | None = None
    losses: Tensors | None = None


def predictions(
    predictor: Predictor,
    batches: Iterable[Tensor],
    top_k: int,
    threshold: float | None,
    classes: Sequence[str] | None,
    precision: Precision,
) -> list[list[Prediction]]:
    class_names = predictor.state.class_names
    names = class_names if classes is None else known_classes(classes, class_names)
    ids = slice(None) if classes is None else ids_of(names, class_names).tolist()
    least_score, furthest = threshold or 0, torch.inf
    if threshold != 0 and (acceptance := predictor.state.acceptance):
        least_score, furthest = threshold or acceptance.score, acceptance.distance
        if predictor.is_stale:
            _say_stale(predictor.state.history)

    def prediction(place: int, score: float, is_accepted: bool) -> Prediction:
        name = names[place]
        return {"label": name, "score": score} if is_accepted else {"label": None, "score": score, "candidate": name}

    found = []
    for batch in batches:
        with predicting_in(precision, batch.device):
            logits, distances, _ = predictor.answer(batch)
        scores, places = logits[:, ids].float().softmax(dim=1).topk(min(top_k, len(names)))
        is_accepted = (scores.cpu().double() >= least_score) & (distances <= furthest).cpu().unsqueeze(1)
        rows = zip(places.tolist(), scores.tolist(), is_accepted.tolist(), strict=True)
        found += [list(map(prediction, *row)) for row in rows]
    return found


def known_classes(classes: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """A user's choice among the model's `class_names`, checked."""
    if isinstance(classes, str):
        raise TypeError("classes must be a list of class names.")
    names = list(dict.fromkeys(clean_name(str(name)) for name in classes))
    if not names:
        raise ValueError("classes must name at least one class.")
    refuse_unknown("class", names, dict.fromkeys(class_names))
    return names


@lru_cache(maxsize=1)
def _say_stale(history: tuple[str, ...]) -> None:
    """Once for a state of the model, and not for every request that it serves."""
    logger.warning(STALE)
