"""Features of images that are evaluated again and again."""

import hashlib
from collections.abc import Callable

import torch
from torch import Tensor

MAX_BYTES = 256 * 2**20


class FeatureCache:
    """A finished task's prompt never changes, so neither does an image's feature under it."""

    def __init__(self) -> None:
        self._rows: dict[tuple[bytes, int], int] = {}
        self._table = torch.empty(0)

    def fetch(
        self, encode: Callable[[Tensor, Tensor | None], Tensor], pixel_values: Tensor, tasks: Tensor | None
    ) -> Tensor:
        digests = [hashlib.sha256(image.tobytes()).digest() for image in pixel_values.cpu().numpy()]
        keys = list(zip(digests, [-1] * len(digests) if tasks is None else tasks.tolist(), strict=True))
        found = {key: self._table[self._rows[key]] for key in keys if key in self._rows}
        if missing := [index for index, key in enumerate(keys) if key not in found]:
            fresh = encode(pixel_values[missing], None if tasks is None else tasks[missing]).cpu()
            for index, feature in zip(missing, fresh, strict=True):
                found[keys[index]] = feature
                self._keep(keys[index], feature)
        return torch.stack([found[key] for key in keys]).to(pixel_values.device)

    def _keep(self, key: tuple[bytes, int], feature: Tensor) -> None:
        if not self._rows:  # memory is taken only as rows are written
            with torch.inference_mode(False):  # or it could not be written outside that mode
                self._table = torch.empty(MAX_BYTES // max(feature.nbytes, 1024), len(feature))
        if len(self._rows) < len(self._table):
            self._table[self._rows.setdefault(key, len(self._rows))] = feature
