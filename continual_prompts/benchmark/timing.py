"""Time in units of F: one plain `transformers` forward of the same images, at the same precision, in the same run."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backbones.families import stock_forward
from ..data.labelled import LabelledImages
from ..data.passes import normalised
from ..model import ContinualModel
from ..reports.results import Timing
from ..utils.devices import quickest_batch_size

TIMED_BATCHES = 4


class Stopwatch:
    def __init__(self, model: ContinualModel, base: Any) -> None:
        self.model = model
        self.base = base

    def learning(self, images: LabelledImages, seconds: float, epochs: float, dtype: torch.dtype) -> Timing:
        batches = self._sample(images)
        with torch.autocast(self.model.device.type, dtype, enabled=dtype != torch.float32):
            (plain,) = _time([self._plain_forward], batches)
        timed_images = sum(len(batch) for batch in batches)
        return Timing(seconds=seconds, plain_seconds=plain * epochs * len(images) / timed_images)

    def prediction(self, images: LabelledImages) -> Timing:
        """From pixel values to logits."""
        seconds, plain = _time([lambda batch: self.model(batch).logits, self._plain_forward], self._sample(images))
        return Timing(seconds=seconds, plain_seconds=plain)

    def _plain_forward(self, pixel_values: Tensor) -> Tensor:
        frames = pixel_values.flatten(0, -4)  # of clips
        return stock_forward(self.base, frames)

    def _sample(self, images: LabelledImages) -> Sequence[Tensor]:
        """A few batches from all over `images`, since some images cost more than others."""
        device = self.model.device
        size = quickest_batch_size(device)
        count = min(len(images), TIMED_BATCHES * size)
        preprocessing = self.model.preprocessing
        squares = [images.squares(place * len(images) // count, preprocessing) for place in range(count)]
        pixel_values = normalised(preprocessing, squares, device)
        return pixel_values.tensor_split(math.ceil(count / size))


@torch.no_grad()
def _time(functions: Sequence[Callable[[Tensor], Tensor]], batches: Sequence[Tensor]) -> list[float]:
    """Each function's seconds for all batches. They take turns, so that a busy machine slows them alike."""

    def seconds(function: Callable[[Tensor], Tensor], batch: Tensor) -> float:
        started = time.perf_counter()
        function(batch).cpu()  # which waits for the device
        return time.perf_counter() - started

    for function in functions:  # a first call is slower, and does not count
        seconds(function, batches[0])
    totals = [0.0] * len(functions)
    for batch in batches:
        for index, function in enumerate(functions):
            totals[index] += seconds(function, batch)
    return totals
