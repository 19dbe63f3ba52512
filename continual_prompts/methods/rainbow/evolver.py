"""Prompt evolution: section 3.2 of the RainbowPrompt paper, for all layers and tasks at once."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import RainbowPromptConfig


class LayerwiseLinear(nn.Module):
    """One matrix for each transformer layer, applied to [layers, ..., inputs]."""

    def __init__(self, layers: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(layers, inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.einsum("l...i,lio->l...o", rows, self.weight)


class LayerwiseNorm(nn.Module):
    """One LayerNorm for each transformer layer, applied to [layers, tasks, rows, width]."""

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(layers, 1, 1, width))
        self.bias = nn.Parameter(torch.zeros(layers, 1, 1, width))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.addcmul(self.bias, F.layer_norm(rows, rows.shape[-1:]), self.gain)


class Evolver(nn.Module):
    """Turns the base prompts of all tasks so far into one prompt for the newest."""

    def __init__(self, layers: int, width: int, config: RainbowPromptConfig) -> None:
        super().__init__()
        self.config = config
        self.query = LayerwiseLinear(layers, width, config.projection_dim)
        self.key = LayerwiseLinear(layers, width, config.projection_dim)
        self.value = LayerwiseLinear(layers, width, config.projection_dim)
        self.output = LayerwiseLinear(layers, config.projection_dim, width)
        self.transform_norm = LayerwiseNorm(layers, width)
        if config.alignment:
            self.down = LayerwiseLinear(layers, width, config.alignment_dim)
            self.up = LayerwiseLinear(layers, config.alignment_dim, width)
            self.align_norm = LayerwiseNorm(layers, width)

    def forward(self, base_prompts: Tensor, embedding: Tensor, tasks: int) -> Tensor:
        """[layers, prompts, rows, width], the newest task's last, and its embedding [width] -> [layers, rows, width].

        With fewer prompts than `tasks`, the earlier ones stand for those that are left out.
        """
        prompts = self._transform(base_prompts[:, -1:], self._condition(base_prompts, embedding))
        if self.config.alignment:
            prompts = self.align_norm(prompts + self.up(self.down(prompts).relu()))  # eq. 4
        earlier = prompts[:, :-1].sum(dim=1) * ((tasks - 1) / max(1, prompts.shape[1] - 1))
        return (earlier + prompts[:, -1]) / tasks  # eq. 5

    def _condition(self, prompts: Tensor, embedding: Tensor) -> Tensor:
        if self.config.task_conditioning == "off":
            return prompts
        rows, width = prompts.shape[-2:]
        weighted = (prompts @ embedding / math.sqrt(width)).softmax(dim=-1).unsqueeze(-1) * prompts
        if self.config.task_conditioning == "literal":  # as printed, every row becomes the same weighted mean
            return weighted.sum(dim=-2, keepdim=True).expand_as(prompts)
        return rows * weighted

    def _transform(self, newest: Tensor, prompts: Tensor) -> Tensor:
        query = self.query(newest)  # eq. 1
        key = self.key(prompts)
        value = self.value(prompts)
        scale = key.shape[-1] ** -0.5
        if self.config.task_level:
            value = (query @ key.mT * scale).softmax(dim=-1) @ value  # eq. 2: rows attend to rows
        if self.config.feature_level:
            value = value @ (query.mT @ key * scale).softmax(dim=-1).mT  # eq. 3: features attend to features
        return self.transform_norm(prompts + self.output(value))
