"""Adaptive prompting: section 3.3 of the RainbowPrompt paper."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...utils.devices import send

LOGIT_BOUND = 6.0  # the sparsity loss has no floor, so unbounded logits would close every gate in the end
INITIAL_LOGIT = 3.0  # open, so that a task too short to move the gates loses few layers to chance


class Gate(nn.Module):
    """Learns which layers take a prompt. It is soft until `decide` draws the layers, once."""

    def __init__(self, layers: int, rate: float, temperature: float) -> None:
        super().__init__()
        self.rate = rate
        self.temperature = temperature
        # Adam moves every parameter equally fast, so dividing by `rate` here multiplies the gates' learning rate.
        self.position = nn.Parameter(torch.full((layers,), math.atanh(INITIAL_LOGIT / LOGIT_BOUND) / rate))
        self.open_layers: tuple[int, ...] = ()

    @property
    def logits(self) -> Tensor:
        """log α - log(1 - α), for each layer's probability α of being open."""
        return LOGIT_BOUND * torch.tanh(self.rate * self.position)

    def log_gates(self) -> Tensor:
        """The log of eq. 6. A Gumbel-softmax of two outcomes is a sigmoid, and two Gumbels differ by a logistic."""
        noise = send(torch.rand(self.position.shape).logit(eps=1e-6), self.position.device) if self.training else 0
        return F.logsigmoid((self.logits + noise) / self.temperature)

    def sparsity_loss(self) -> Tensor:
        return F.logsigmoid(self.logits).sum()

    def decide(self) -> tuple[int, ...]:
        if not self.open_layers:
            probabilities = self.logits.detach().sigmoid().cpu()
            drawn = (torch.rand(probabilities.shape) < probabilities).nonzero().flatten().tolist()
            self.open_layers = tuple(drawn or [int(probabilities.argmax())])
        return self.open_layers

    def get_extra_state(self) -> Tensor:
        """The decision is part of the state dict, and so of checkpoints."""
        return torch.tensor(self.open_layers, dtype=torch.long)

    def set_extra_state(self, state: Tensor) -> None:
        self.open_layers = tuple(state.tolist())
