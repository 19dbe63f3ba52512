"""Features of images that are evaluated again and again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

MAX_BYTES = 256 * 2**20

Key = tuple[int, int]  # an image's hash, and the task of the prompt or -1


class FeatureCache:
    """A finished task's prompt never changes, so neither does an image's feature under it."""

    def __init__(self) -> None:
        self._rows: dict[Key, int] = {}
        self._table = torch.empty(0)

    def fetch(self, keys: Sequence[Key], encode: Callable[[list[int]], Tensor]) -> Tensor:
        """A feature for each key. `encode` makes those that are missing, from their places among the keys."""
        found = {key: self._table[self._rows[key]] for key in keys if key in self._rows}
        if missing := [place for place, key in enumerate(keys) if key not in found]:
            fresh = encode(missing).cpu()
            if not self._rows:  # memory is taken only as rows are written
                with torch.inference_mode(False):  # or it could not be written outside that mode
                    self._table = torch.empty(MAX_BYTES // max(fresh[0].nbytes, 1024), fresh.shape[1])
            for place, feature in zip(missing, fresh, strict=True):
                found[keys[place]] = feature
                if len(self._rows) < len(self._table):
                    self._table[self._rows.setdefault(keys[place], len(self._rows))] = feature
        return torch.stack([found[key] for key in keys])


Caches = defaultdict[int, FeatureCache]  # by the images' size


class CachedBatch(NamedTuple):
    """A batch whose images are known by the hashes that were taken when they were checked."""

    caches: Caches
    pixel_values: Tensor
    hashes: Sequence[int]

    def part(self, rows: Tensor, pixel_values: Tensor) -> Self:
        return self._replace(pixel_values=pixel_values, hashes=[self.hashes[row] for row in rows.tolist()])

    def fetch(self, encode: Callable[..., Tensor], pixel_values: Tensor, tasks: Tensor | None = None) -> Tensor:
        """A method's `encode`, which is asked only for what the cache lacks."""
        if pixel_values is not self.pixel_values:
            return encode(pixel_values, tasks)
        keys = list(zip(self.hashes, [-1] * len(self.hashes) if tasks is None else tasks.tolist(), strict=True))
        cache = self.caches[pixel_values.shape[-1]]
        found = cache.fetch(keys, lambda rows: encode(pixel_values[rows], None if tasks is None else tasks[rows]))
        return found.to(pixel_values.device)
