"""How a task moved the features, as a linear map that the earlier tasks' statistics can follow."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

PENALTY = 0.3  # on the map's distance from the identity, so that directions which no image spans stay as they are


class Drift(NamedTuple):
    """An image whose unit feature was x now has about x @ matrix + shift."""

    matrix: Tensor  # [size, size]
    shift: Tensor  # [size]

    @classmethod
    def fit(cls, before: Tensor, after: Tensor) -> Self:
        """By ridge regression, from the same images' features [images, size] before and after."""
        before = F.normalize(before).double()
        after = F.normalize(after).double()
        centred = before - before.mean(dim=0)
        identity = torch.eye(before.shape[1], dtype=torch.float64)
        change = torch.linalg.solve(centred.T @ centred + PENALTY * identity, centred.T @ (after - before))
        matrix = identity + change
        shift = after.mean(dim=0) - before.mean(dim=0) @ matrix
        return cls(matrix.float().contiguous(), shift.float())

    def inverse(self) -> Self:
        matrix = torch.linalg.inv(self.matrix.double()).float().contiguous()
        return type(self)(matrix, -self.shift @ matrix)

    def then(self, later: "Drift") -> Self:
        """This drift, followed by a `later` one."""
        return type(self)(self.matrix @ later.matrix, self.shift @ later.matrix + later.shift)
