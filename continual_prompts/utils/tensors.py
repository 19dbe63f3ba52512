"""Tensors by name. Slashes group the names, as folders group files."""

from collections.abc import Mapping

from torch import Tensor

Tensors = dict[str, Tensor]


def into_group(group: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{group}/{name}": tensor for name, tensor in tensors.items()}


def from_group(group: str, tensors: Mapping[str, Tensor]) -> Tensors:
    prefix = f"{group}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def outside_group(group: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{group}/")}
