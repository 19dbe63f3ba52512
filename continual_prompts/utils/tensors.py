"""Small functions on tensors, and on tensors by name. Slashes group the names, as folders group files."""

from collections.abc import Mapping

import torch
from torch import Tensor

Tensors = dict[str, Tensor]


def into_group(group: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{group}/{name}": tensor for name, tensor in tensors.items()}


def from_group(group: str, tensors: Mapping[str, Tensor]) -> Tensors:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def outside_group(group: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{group}/")}


def best_by_owner(scores: Tensor, owners: Tensor, owner_count: int) -> Tensor:
    """[images, entries] -> [images, owners]: the highest score among each owner's entries, or -inf if it has none.

    `owners` [entries] says to which class or task each entry belongs.
    """
    lowest = scores.new_full((scores.shape[0], owner_count), -torch.inf)
    return lowest.scatter_reduce(1, owners.expand_as(scores), scores, "amax")
