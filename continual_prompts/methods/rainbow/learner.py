"""What RainbowPrompt trains during one task: Θ of eq. 7."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...backbones.prompts import Prefix
from ...utils.devices import send
from ...utils.tensors import Tensors
from ..base import Batch, Learner
from .config import RainbowPromptConfig
from .evolver import Evolver
from .gate import Gate


class RainbowLearner(Learner):
    earlier_prompts: Tensor  # [layers, earlier tasks, rows, width], frozen
    mean_direction: Tensor  # of the task's unit queries

    def __init__(
        self, config: RainbowPromptConfig, evolver: Evolver, earlier_prompts: Tensor, queries: Tensor, head: nn.Module
    ) -> None:
        super().__init__()
        depth, earlier, rows, width = earlier_prompts.shape
        self.config = config
        self.evolver = evolver
        self.head = head
        self.register_buffer("earlier_prompts", earlier_prompts, persistent=False)
        self.register_buffer("mean_direction", F.normalize(queries).mean(dim=0), persistent=False)
        start = earlier_prompts[:, -1] if earlier and config.warm_start else 2 * torch.rand(depth, rows, width) - 1
        self.base_prompt = nn.Parameter(start.clone())
        self.embedding = nn.Parameter(queries.mean(dim=0))  # a random start does not converge on small tasks
        self.gate = None if config.layers else Gate(depth, config.gate_rate, config.gate_temperature)

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        config = self.config
        prompt = self.evolved_prompt()
        losses = {}
        if self.gate and not self.gate.open_layers:
            log_gates = self.gate.log_gates()
            prefixes = {
                layer: Prefix.halves(prompt[layer, None], gate) for layer, gate in enumerate(log_gates.split(1))
            }
            losses["sparsity"] = config.sparsity_weight * self.gate.sparsity_loss()
        else:
            prefixes = {layer: Prefix.halves(prompt[layer, None]) for layer in self.open_layers()}
        logits = self.head(backbone.image(batch.pixel_values, prefixes, config.patch_dropout if self.training else 0))
        if batch.labels is not None:
            losses["classification"] = F.cross_entropy(logits, batch.labels)
        # The mean cosine to all the task's queries is one dot product, so no step needs a query of its own.
        cosine = (self.mean_direction * F.normalize(self.embedding, dim=0)).sum()
        return logits, losses | {"matching": config.matching_weight * (1 - cosine)}

    def set_progress(self, share: float) -> None:
        if share >= self.config.soft_gate_share:
            self.open_layers()

    def evolved_prompt(self) -> Tensor:
        """Eq. 5 is a mean over the tasks, so a training step can estimate it from a sample of the earlier ones."""
        earlier = self.earlier_prompts
        count = self.earlier_prompts.shape[1]
        if self.training and count > self.config.sampled_tasks:
            earlier = earlier[:, send(torch.randperm(count)[: self.config.sampled_tasks], earlier.device)]
        return self.evolver(torch.cat([earlier, self.base_prompt.unsqueeze(1)], dim=1), self.embedding, count + 1)

    def open_layers(self) -> tuple[int, ...]:
        """The layers that take the prompt. Asking ends the gate's soft phase."""
        return self.gate.decide() if self.gate else self.config.layers or ()
