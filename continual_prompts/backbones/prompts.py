"""The ways to prompt a layer, and the attention through which a prefix reaches a transformers model."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "continual_prompts"


class Prefix(NamedTuple):
    """A prompt whose rows join one layer's keys and values, after their projections. Later layers do not see them.

    A `batch` of 1 serves every image.

    Attributes:
        key: [batch, rows, width], with the heads side by side.
        value: The same shape.
        log_gate: [batch], added to the rows' attention logits. None or 0 counts them in full, and -inf removes them.

    Example:
        ```python
        rows = torch.zeros(1, 5, backbone.image.width)
        features = backbone.image(pixel_values, {0: Prefix(key=rows, value=rows)})
        ```
    """

    key: Tensor
    value: Tensor
    log_gate: Tensor | None = None

    @classmethod
    def halves(cls, rows: Tensor, log_gate: Tensor | None = None) -> "Prefix":
        """Split one tensor into keys and values.

        Args:
            rows: [batch, rows, width]. The first half are the keys.
            log_gate: As for the class.

        Returns:
            A prefix of half as many rows.

        Example:
            ```python
            Prefix.halves(torch.zeros(1, 20, 384)).key.shape  # [1, 10, 384]
            ```
        """
        key, value = rows.chunk(2, dim=1)
        return cls(key, value, log_gate)


class PromptTokens(NamedTuple):
    """Rows that join the sequence before one layer, after the class token if there is one, and stay in it.

    Attributes:
        rows: [batch, rows, width]. A `batch` of 1 serves every image.

    Example:
        ```python
        prompt = PromptTokens(torch.zeros(1, 5, backbone.image.width))
        features = backbone.image(pixel_values, {0: prompt}, read=backbone.image.prompt_slice(prompt))
        ```
    """

    rows: Tensor


# A function is given the tokens that enter its layer, [batch, tokens, width].
Prompt = Prefix | PromptTokens | Callable[[Tensor], Prefix]
Prompts = Mapping[int, Prompt]  # by layer


def repeated(prompt: Prompt, times: int) -> Prompt:
    """For a batch in which each image stands `times` times in a row."""
    if not isinstance(prompt, tuple):
        return prompt
    parts: list[Any] = [one if one is None or len(one) == 1 else one.repeat_interleave(times, 0) for one in prompt]
    return type(prompt)(*parts)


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
