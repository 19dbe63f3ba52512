"""Key/value prefixes for the attention layers of a transformers model."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from .prompts import Prefix

IMPLEMENTATION = "continual_prompts"


class _Active(threading.local):
    # Per thread, so that concurrent predictions cannot see each other's prompts. A forward keyword would be
    # simpler, but Dinov2 drops it in transformers 5.17, and a ContextVar breaks torch.compile.
    prefixes: tuple[Prefix, ...] = ()


_active = _Active()


def accept_prefixes(attention: nn.Module) -> None:
    """Route one attention module, and no other that shares its config, through our attention function."""
    config: Any = copy.deepcopy(attention.config)
    config._attn_implementation = IMPLEMENTATION
    attention.config = config


@contextmanager
def prefixed(*prefixes: Prefix) -> Iterator[None]:
    """Give `prefixes` to the attention that runs inside this block."""
    _active.prefixes = prefixes
    try:
        yield
    finally:
        _active.prefixes = ()


def _attend(
    module: nn.Module,
    query: Tensor,  # [batch, heads, tokens, head width], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: None,  # images have no padding
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    batch, heads = query.shape[:2]

    def split_heads(rows: Tensor) -> Tensor:
        return rows.to(query.dtype).unflatten(-1, (heads, -1)).transpose(1, 2).expand(batch, -1, -1, -1)

    mask = None
    for prefix in _active.prefixes:
        if mask is not None:
            mask = F.pad(mask, (prefix.key.shape[1], 0))
        if prefix.log_gate is not None:
            gate = prefix.log_gate.to(query.dtype).view(-1, 1, 1, 1).expand(batch, 1, 1, prefix.key.shape[1])
            gate = F.pad(gate, (0, key.shape[2]))
            mask = gate if mask is None else mask + gate
        key = torch.cat([split_heads(prefix.key), key], dim=2)
        value = torch.cat([split_heads(prefix.value), value], dim=2)
    return _attention(query, key, value, mask, scaling).transpose(1, 2), None


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    if not (query.is_cpu and query.dtype == torch.bfloat16 and torch.is_grad_enabled()):
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    with torch.autocast("cpu", enabled=False):  # a CPU's backward pass in bfloat16 would take a quarter of the step
        mask = None if mask is None else mask.float()
        return F.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, scale=scale).bfloat16()


AttentionInterface.register(IMPLEMENTATION, _attend)
