"""The images and the randomness of each optimiser step.

Both follow from the seed, the task and the step's number alone. So a resumed run repeats an uninterrupted one, and
it does not matter how processes and gradient accumulation split a step's images between them.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..active_task import ActiveTask
from ..data.batches import in_threads
from ..data.pixels import normalised
from ..data.preprocessing import Augmentation
from ..methods.base import Batch
from ..utils.devices import send
from ..utils.processes import Processes


class Part(NamedTuple):
    """One forward pass of a step."""

    batch: Batch
    earlier_features: Tensor  # its images' queries, from before the task
    weight: float  # its share of the step's images

    def to(self, device: torch.device) -> "Part":
        batch = Batch(*(None if tensor is None else send(tensor, device) for tensor in self.batch))
        return Part(batch, send(self.earlier_features, device), self.weight)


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
        self.reads_pixels = active.reads_pixels or augmentation != "none"
        self.accumulation = accumulation
        self.augmentation = augmentation
        self.images_per_step = batch_size * accumulation * self.data.processes.size

    def between(self, start: int, stop: int) -> Iterator[list[Part]]:
        """This process's parts of each step."""
        for parts in in_threads(self._load, self._rows(start, stop)):
            yield [part.to(self.data.device) for part in parts]

    def _rows(self, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        # An epoch's steps are equally full: a last step of one image would move the weights as far as any other.
        steps_per_epoch = math.ceil(len(self.data) / self.images_per_step)
        for step in range(start, stop):
            epoch, position = divmod(step, steps_per_epoch)
            if position == 0 or step == start:
                with seeded(*self.key, "order", epoch):
                    order = torch.randperm(len(self.data)).tensor_split(steps_per_epoch)
            yield epoch, order[position]

    def _load(self, step: tuple[int, Tensor]) -> list[Part]:
        epoch, rows = step
        own = rows[list(self.data.processes.shard(len(rows)))]
        shares = (Processes(index, self.accumulation).shard(len(own)) for index in range(self.accumulation))
        parts = [self._part(epoch, own[list(share)], len(share) / len(rows)) for share in shares if share]
        return parts or [self._part(epoch, rows[:1], 0.0)]  # a process without images still joins the step

    def _part(self, epoch: int, rows: Tensor, weight: float) -> Part:
        return Part(self._batch(epoch, rows), self.data.queries[rows], weight)

    def _batch(self, epoch: int, rows: Tensor) -> Batch:
        draws = torch.tensor([_random(*self.key, "draw", epoch, row).random() for row in rows.tolist()])
        if not self.reads_pixels:
            return Batch(None, self.labels[rows], self.data.queries[rows], draws)
        preprocessing = self.data.preprocessing
        frames = []
        for row in rows.tolist():
            rng = _random(*self.key, epoch, row)
            frames.append(preprocessing.frames(self.data.images.frames(row, rng), self.augmentation, rng))
        return Batch(normalised(preprocessing, frames), self.labels[rows], draws=draws)


def _random(*keys: object) -> random.Random:
    return random.Random(repr(keys))
