"""The images and the randomness of each optimiser step.

Both follow from the seed, the task and the step's number alone. So a resumed run repeats an uninterrupted one, and
it does not matter how processes and gradient accumulation split a step's images between them.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import tee
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.batches import batches_in_threads
from ..data.images.preprocessing import Augmentation
from ..data.passes import normalised
from ..learning.active_task import ActiveTask
from ..methods.base import Batch
from ..utils.devices import send
from ..utils.processes import Processes


class Part(NamedTuple):
    """One forward pass of a step."""

    batch: Batch
    earlier_features: Tensor  # its images' queries, from before the task
    weight: float  # its share of the step's images


@contextmanager
def seeded(*keys: object) -> Iterator[None]:
    """Seed torch's CPU generator, from which the methods draw, and give the caller's state back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_random(*keys).getrandbits(63))
        yield


class Steps:
    def __init__(
        self, active: ActiveTask, seed: int, batch_size: int, accumulation: int, augmentation: Augmentation
    ) -> None:
        self.data = active.training_data
        self.key = (seed, active.task.index)
        self.labels = active.own_labels(self.data.labels).cpu()
        self.reads_pixels = active.learner.reads_pixels or len(active.trainable.lora) > 0 or augmentation != "none"
        self.accumulation = accumulation
        self.augmentation = augmentation
        self.images_per_step = batch_size * accumulation * self.data.processes.size
        self.per_epoch = math.ceil(len(self.data) / self.images_per_step)

    def between(self, start: int, stop: int) -> Iterator[list[Part]]:
        """This process's parts of each step."""
        steps, steps_ahead = tee(self._rows(start, stop))
        to_read = ([(epoch, row) for row in rows if self.reads_pixels] for epoch, rows, _ in steps_ahead)
        for squares, (epoch, rows, total) in zip(batches_in_threads(self._squares, to_read), steps, strict=True):
            shards = (Processes(index, self.accumulation).shard(len(rows)) for index in range(self.accumulation))
            parts = (slice(shard.start, shard.stop) for shard in shards if shard)
            yield [self._part(epoch, rows[part], squares[part], total) for part in parts]

    def _rows(self, start: int, stop: int) -> Iterator[tuple[int, list[int], float]]:
        """For each step, its epoch, this process's images, and the number that all processes have."""
        # An epoch's steps are equally full: a last step of one image would move the weights as far as any other.
        for step in range(start, stop):
            epoch, position = divmod(step, self.per_epoch)
            if position == 0 or step == start:
                with seeded(*self.key, "order", epoch):
                    order = torch.randperm(len(self.data)).tensor_split(self.per_epoch)
            rows = order[position].tolist()
            own = [rows[place] for place in self.data.processes.shard(len(rows))]
            # A process without images still joins the step, with one that has no weight.
            yield (epoch, own, len(rows)) if own else (epoch, rows[:1], math.inf)

    def _squares(self, image: tuple[int, int]) -> np.ndarray:
        epoch, row = image
        return self.data.images.squares(row, self.data.preprocessing, self.augmentation, _random(*self.key, epoch, row))

    def _part(self, epoch: int, rows: list[int], squares: list[np.ndarray], total: float) -> Part:
        device = self.data.device
        draws = torch.tensor([_random(*self.key, "draw", epoch, row).random() for row in rows])
        labels = send(self.labels[rows], device)
        queries = send(self.data.queries[rows], device)
        pixel_values = normalised(self.data.preprocessing, squares, device) if self.reads_pixels else None
        batch = Batch(pixel_values, labels, None if self.reads_pixels else queries, send(draws, device))
        return Part(batch, queries, len(rows) / total)


def _random(*keys: object) -> random.Random:
    return random.Random(repr(keys))
