"""What a model returns, and what decides whether an answer gets its label."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NotRequired, TypedDict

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

Reason = Literal["far from all classes", "low score"]


class Prediction(TypedDict):
    """One class for one image, as a plain dictionary.

    Attributes:
        label: The class, or None if the model does not stand by it.
        score: Its softmax, from 0 to 1.
        distance: How far the image lies from all classes. With the Gaussian classifier, a class's own images lie
            about 1 away. It is 0 where the classifier cannot tell.
        candidate: Only where `label` is None: the class that was withheld.
        reason: Likewise: "far from all classes", or else "low score".

    Example:
        ```python
        (best,) = model.predict(["heron.jpg"])[0]
        print(best["label"] or f"perhaps {best['candidate']}")
        ```
    """

    label: str | None
    score: float
    distance: float
    candidate: NotRequired[str]
    reason: NotRequired[Reason]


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

    def prediction(place: int, score: float, distance: float, is_far: bool) -> Prediction:
        if score >= least_score and not is_far:
            return {"label": names[place], "score": score, "distance": distance}
        reason: Reason = "far from all classes" if is_far else "low score"
        return {"label": None, "score": score, "distance": distance, "candidate": names[place], "reason": reason}

    found = []
    for batch in batches:
        with predicting_in(precision, batch.device):
            logits, distances, _ = predictor.answer(batch)
        scores, places = logits[:, ids].float().softmax(dim=1).topk(min(top_k, len(names)))
        is_far = ~(distances <= furthest)
        for own_places, own_scores, *image in zip(
            *(one.tolist() for one in (places, scores, distances, is_far)), strict=True
        ):
            found.append([prediction(*pair, *image) for pair in zip(own_places, own_scores, strict=True)])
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
