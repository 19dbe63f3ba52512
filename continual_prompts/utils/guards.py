"""Refuses those of `nn.Module`'s operations that would spoil what a model has learned."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn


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
