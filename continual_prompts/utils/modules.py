"""Helpers for `torch.nn` modules."""

import copy
import threading
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .tensors import Tensors

Module = TypeVar("Module", bound=nn.Module)


class TensorGroup(nn.Module):
    """Named tensors that move between devices with the model."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().to(device))

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    def as_dict(self) -> Tensors:
        return dict(self.named_buffers(remove_duplicate=False))


def shallow_copy(module: Module) -> Module:
    """A module with the same children and tensors, any of which can be replaced without touching `module`."""
    twin = copy.copy(module)
    for registry in ("_modules", "_parameters", "_buffers"):
        vars(twin)[registry] = dict(vars(module)[registry])
    return twin


class CopyableLock:
    """A reentrant lock, whose copy or pickle is a new one that nobody holds."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return CopyableLock, ()
