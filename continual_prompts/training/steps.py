"""The images and the randomness of each optimiser step.

Both follow from the seed, the task and the step's number alone. So a resumed run repeats an uninterrupted one, and
it does not matter how processes and gradient accumulation split a step's images between them.
"""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, tee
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


class _Share(NamedTuple):
    """The images of a `Part`."""

    epoch: int
    rows: Tensor
    weight: float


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
        self.per_epoch = math.ceil(len(self.data) / self.images_per_step)

    def between(self, start: int, stop: int) -> Iterator[list[Part]]:
        """This process's parts of each step."""
        steps, steps_ahead = tee(self._shares(epoch, rows) for epoch, rows in self._rows(start, stop))
        loaded = batches_in_threads(self._squares, map(self._images_to_read, steps_ahead))
        for squares, shares in zip(map(iter, loaded), steps, strict=True):
            yield [self._part(share, list(islice(squares, len(share.rows)))) for share in shares]

    def _rows(self, start: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        # An epoch's steps are equally full: a last step of one image would move the weights as far as any other.
        for step in range(start, stop):
            epoch, position = divmod(step, self.per_epoch)
            if position == 0 or step == start:
                with seeded(*self.key, "order", epoch):
                    order = torch.randperm(len(self.data)).tensor_split(self.per_epoch)
            yield epoch, order[position]

    def _shares(self, epoch: int, rows: Tensor) -> list[_Share]:
        own = rows[list(self.data.processes.shard(len(rows)))]
        shards = (Processes(index, self.accumulation).shard(len(own)) for index in range(self.accumulation))
        shares = [_Share(epoch, own[list(shard)], len(shard) / len(rows)) for shard in shards if shard]
        return shares or [_Share(epoch, rows[:1], 0.0)]  # a process without images still joins the step

    def _images_to_read(self, shares: list[_Share]) -> list[tuple[int, int]]:
        return [(share.epoch, row) for share in shares for row in share.rows.tolist()] if self.reads_pixels else []

    def _squares(self, image: tuple[int, int]) -> np.ndarray:
        epoch, row = image
        return self.data.images.squares(row, self.data.preprocessing, self.augmentation, _random(*self.key, epoch, row))

    def _part(self, share: _Share, squares: list[np.ndarray]) -> Part:
        device = self.data.device
        draws = torch.tensor([_random(*self.key, "draw", share.epoch, row).random() for row in share.rows.tolist()])
        labels = send(self.labels[share.rows], device)
        queries = send(self.data.queries[share.rows], device)
        if self.reads_pixels:
            batch = Batch(normalised(self.data.preprocessing, squares, device), labels, draws=send(draws, device))
        else:
            batch = Batch(None, labels, queries, send(draws, device))
        return Part(batch, queries, share.weight)


def _random(*keys: object) -> random.Random:
    return random.Random(repr(keys))
