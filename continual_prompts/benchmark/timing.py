"""Time in units of F: one plain `transformers` forward of the same images, at the same precision, in the same run."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..backbones.architectures import stock_class_token
from ..data.labelled import LabelledImages
from ..model import ContinualModel
from ..utils.devices import quickest_batch_size

TIMED_BATCHES = 4


class Timing(TypedDict):
    """The seconds that some work took, and those that plain forwards of as many images take."""

    seconds: float
    plain_seconds: float


class Stopwatch:
    def __init__(self, model: ContinualModel, base: Any) -> None:
        self.model = model
        self.base = base

    def learning(self, images: LabelledImages, seconds: float, epochs: float, dtype: torch.dtype) -> Timing:
        batches = self._sample(images)
        with torch.autocast(self.model.device.type, dtype, enabled=dtype != torch.float32):
            (plain,) = _time([self._plain_forward], batches)
        return Timing(seconds=seconds, plain_seconds=plain * epochs * len(images) / sum(map(len, batches)))

    def prediction(self, images: LabelledImages) -> Timing:
        """From pixel values to logits."""
        seconds, plain = _time([lambda pixels: self.model(pixels).logits, self._plain_forward], self._sample(images))
        return Timing(seconds=seconds, plain_seconds=plain)

    def _plain_forward(self, pixel_values: Tensor) -> Tensor:
        frames = pixel_values.flatten(0, -4)  # of clips
        return stock_class_token(self.base, frames)

    def _sample(self, images: LabelledImages) -> Sequence[Tensor]:
        """A few batches from all over `images`, since some images cost more than others."""
        device = self.model.device
        size = quickest_batch_size(device)
        count = min(len(images), TIMED_BATCHES * size)
        sources = [images.image(place * len(images) // count) for place in range(count)]
        return self.model.preprocess(sources).to(device).tensor_split(math.ceil(count / size))


@torch.no_grad()
def _time(functions: Sequence[Callable[[Tensor], Tensor]], batches: Sequence[Tensor]) -> list[float]:
    """Each function's seconds for all batches. They take turns, so that a busy machine slows them alike."""

    def seconds(function: Callable[[Tensor], Tensor], batch: Tensor) -> float:
        started = time.perf_counter()
        function(batch).cpu()  # which waits for the device
        return time.perf_counter() - started

    _warm_up, *rounds = [[seconds(function, batch) for function in functions] for batch in (batches[0], *batches)]
    return [sum(own) for own in zip(*rounds, strict=True)]
