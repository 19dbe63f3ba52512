"""What the middle layers' patches add to an image's feature.

A base's last layer keeps what its pretraining needed. Colours, strokes and their places are still there halfway up.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class PatchPooling(NamedTuple):
    """Averages the patches that enter one layer, in the cells of a grid and in groups of channels."""

    depth: float  # of that layer, as a share of the encoder's
    focus: int  # a patch counts by this power of a sine that peaks in the image's centre
    cells: int  # along each edge, at most
    channels: int  # at most
    power: int = 1  # of a generalised mean. Above 1, a small detail counts though few patches show it.

    def layer(self, layers: int) -> int:
        return int(self.depth * layers)

    def size(self, edge: int, width: int) -> int:
        """Of the result, for `edge` × `edge` patches of `width` channels."""
        return min(self.cells, edge) ** 2 * min(self.channels, width)

    def __call__(self, patches: Tensor) -> Tensor:
        """From [images, edge, edge, width] to [images, size], of length 1."""
        _, edge, _, width = patches.shape
        window = torch.sin(torch.pi / edge * (torch.arange(edge, device=patches.device) + 0.5)) ** self.focus
        cells = window * _overlaps(min(self.cells, edge), edge, patches.device)
        groups = _overlaps(min(self.channels, width), width, patches.device)
        with torch.autocast(patches.device.type, enabled=False):
            values = F.layer_norm(patches.float(), (width,))
            values = values if self.power == 1 else values.relu() ** self.power
            rows = cells @ values.flatten(2)  # [images, cells, edge × width]
            means = (cells @ rows.unflatten(2, (edge, width))) ** (1 / self.power)  # [images, cells, cells, width]
            return F.normalize((means @ groups.T).flatten(1))


# Chosen on held-out training images of five data sets and three bases. Saved models depend on them.
CENTRE = PatchPooling(depth=1 / 2, focus=2, cells=1, channels=192)
DETAILS = PatchPooling(depth=5 / 6, focus=2, cells=1, channels=192, power=3)
LAYOUT = PatchPooling(depth=1 / 2, focus=0, cells=8, channels=12)
POOLINGS = (CENTRE, DETAILS, LAYOUT)


def _overlaps(spans: int, length: int, device: torch.device) -> Tensor:
    """[spans, length]: how much of each unit lies in each of the equal spans."""
    borders = length / spans * torch.arange(spans + 1, device=device).unsqueeze(1)
    return (borders - torch.arange(length, device=device)).clamp(0, 1).diff(dim=0)
