"""The ways to prompt a layer. A first dimension of 1 serves every image of the batch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor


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
