"""Helpers for `torch.nn` modules."""

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, TypeVar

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


class GuardedModule(nn.Module):
    """It cannot be cast, and a state dict can change only what is being trained."""

    trainable_prefix: ClassVar[str]  # of the state dict's names that can be loaded

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `cuda`, `half` and their like."""
        if fn(torch.empty(0, dtype=torch.float32)).dtype != torch.float32:
            raise TypeError(
                "A continual model stays in float32, since what it has learned would not survive a cast. "
                "To predict in lower precision, wrap the call in torch.autocast."
            )
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        """This runs before any child is loaded, so a refusal changes nothing."""
        for name, own in self.state_dict(keep_vars=True).items():
            given = state_dict.get(prefix + name)
            is_fixed = not (own.requires_grad or name.startswith(self.trainable_prefix))
            if given is not None and is_fixed and not torch.equal(given.to(own.device), own):
                raise RuntimeError(
                    f"load_state_dict cannot change the base model or what has been learned ({name} differs). "
                    "Use save_pretrained and from_pretrained."
                )
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def set_extra_state(self, state: Tensor) -> None:
        """There is nothing to set: it has been found equal to the module's own."""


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
