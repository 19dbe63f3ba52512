"""The ways to prompt a layer. A first dimension of 1 serves every image of the batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


class Prefix(NamedTuple):
    """Rows that join one layer's keys and values, after their projections."""

    key: Tensor  # [batch, rows, width]
    value: Tensor  # [batch, rows, width]
    log_gate: Tensor | None = None  # [batch], added to the rows' attention logits; -inf removes them

    @classmethod
    def halves(cls, rows: Tensor, log_gate: Tensor | None = None) -> "Prefix":
        """From [batch, rows, width], of which the first half are keys and the rest are values."""
        key, value = rows.chunk(2, dim=1)
        return cls(key, value, log_gate)


class PromptTokens(NamedTuple):
    """Rows that join the sequence before one layer, after the class token if there is one, and stay in it."""

    rows: Tensor  # [batch, rows, width]


# A function is given the tokens that enter its layer, [batch, tokens, width].
Prompt = Prefix | PromptTokens | Callable[[Tensor], Prefix]
Prompts = Mapping[int, Prompt]  # by layer


def repeated(prompt: Prompt, times: int) -> Prompt:
    """For a batch in which each image stands `times` times in a row."""
    if not isinstance(prompt, tuple):
        return prompt
    parts: list[Any] = [one if one is None or len(one) == 1 else one.repeat_interleave(times, 0) for one in prompt]
    return type(prompt)(*parts)
