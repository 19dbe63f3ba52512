"""What a model answers about labelled images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.passes import TaskImages
from ..predicting.cache import CachedBatch, FeatureCache
from ..predicting.predictor import Predictor


class Verdicts(NamedTuple):
    """All are [images], on the CPU."""

    answers: Tensor  # class ids
    scores: Tensor
    distances: Tensor
    partial: dict[str, Tensor]  # the answers of each of the method's partial classifiers


def verdicts(
    predictor: Predictor,
    cache: FeatureCache | None,
    data: TaskImages,
    rows: Sequence[int],
    candidates: Tensor | None = None,
) -> Verdicts:
    """About the images in `rows`, among all classes or those whose ids are `candidates`."""
    candidates = torch.arange(len(predictor.state.class_names)) if candidates is None else candidates
    on_device = candidates.to(data.device)
    partial_names: list[str] = []

    def judge(cached: Predictor, pixel_values: Tensor) -> Tensor:
        logits, distances, partial = cached.answer(pixel_values)
        partial_names[:] = partial
        scores = logits[:, on_device].float().softmax(dim=1).amax(dim=1)
        places = [one[:, on_device].argmax(dim=1) for one in (logits, *partial.values())]
        return torch.stack([scores, distances, *(place.float() for place in places)], dim=1)

    scores, distances, *places = through_cache(predictor, cache, data, rows, judge).T.contiguous()
    answers, *partial_answers = (candidates[place.long()] for place in places)
    names = data.processes.gather(partial_names)[-1]  # the last process is the one that always gets an image
    return Verdicts(answers, scores, distances, dict(zip(names, partial_answers, strict=True)))


def through_cache(
    predictor: Predictor,
    cache: FeatureCache | None,
    data: TaskImages,
    rows: Sequence[int],
    ask: Callable[[Predictor, Tensor], Tensor],
) -> Tensor:
    """What `ask` makes of each batch of the images in `rows`, with a predictor that looks their features up."""

    def encode(pixel_values: Tensor, hashes: Sequence[int]) -> Tensor:
        return ask(predictor.with_cache(CachedBatch(cache, pixel_values, hashes) if cache else None), pixel_values)

    return data.encode_by_hash(encode, rows)
