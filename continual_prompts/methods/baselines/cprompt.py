"""CPrompt (Gao et al., 2024): heads are trained to cope with the wrong task's prompt, as they must when testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...backbones.prompts import PromptTokens
from ...classifiers.class_sums import cosines
from ...state.task import Task
from ...utils.devices import rows_at, send
from ...utils.modules import TensorGroup
from ...utils.settings import Count, Positive
from ...utils.tensors import Tensors, best_by_owner
from ..base import Batch
from ..config import Recipe
from ..probes import LinearHead, linear
from ..registry import register_method
from ..visual_prompts import LayersConfig, PromptLearner, SelectingMethod, query_of, token_count


@dataclass(kw_only=True)
class CPromptConfig(LayersConfig):
    """CPrompt (Gao et al., 2024): each task has a prompt and a head, which is trained under other tasks' prompts too.

    So an image is still classified well when the wrong task's prompt is picked for it.

    Attributes:
        prompt_length: The tokens that enter before each of the layers. By default the paper's 50 on a `ViTModel`,
            and otherwise 5.
        layers: The layers to prompt, counted from 0. By default 0 and 5.
        temperature: How much an earlier task's head is smoothed where it scores higher than the current one.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, CPromptConfig(prompt_length=10))
    """

    usual_layers = (0, 5)

    prompt_length: Count | None = None
    temperature: Positive = 1.2

    def defaults(self, backbone: Backbone) -> dict[str, Any]:
        return {"prompt_length": token_count(backbone, paper=50, safe=5)}


class CPromptLearner(PromptLearner[CPromptConfig]):
    def __init__(self, method: "CPrompt", task: Task) -> None:
        super().__init__(method, task)
        first = 0.01 * torch.rand(1, len(self.layers), cast(int, self.config.prompt_length), self.width)
        self.prompt = nn.Parameter(method.inherited("prompt", first))
        self.keys = nn.Parameter(0.01 * torch.rand(len(task.class_names), self.width))
        self.auxiliary_head = LinearHead(len(task.class_names), self.width)
        self.earlier_head_sizes = [len(earlier.class_names) for earlier in method.state.tasks]
        earlier = {name: method.stacked(name) if task.index else one[:0] for name, one in self.tensors().items()}
        earlier["keys"] = earlier["keys"][method.index.rows_besides(task)]
        self.earlier = TensorGroup(earlier, method.backbone.device)

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        features = _encode(backbone, batch.pixel_values, self.layers, self.prompt)
        logits = self.head(features)
        if batch.labels is None:
            return logits, {}
        under_any = logits
        if self.training and self.earlier_head_sizes:
            prompts = torch.cat([self.earlier["prompt"], self.prompt])
            draws = send(torch.rand(batch.labels.shape), prompts.device) if batch.draws is None else batch.draws
            drawn = (draws * len(prompts)).long() % len(prompts)  # float32 may round a draw up to 1
            under_any = self.head(_encode(backbone, batch.pixel_values, self.layers, rows_at(prompts, drawn)))
        queries = query_of(backbone, batch.pixel_values, final_norm=False)
        losses = {
            "auxiliary": F.cross_entropy(self.auxiliary_head(features), batch.labels),
            "keys": F.cross_entropy(cosines(queries, torch.cat([self.keys, self.earlier["keys"]])), batch.labels),
            "classification": F.cross_entropy(under_any, batch.labels),
        }
        if self.earlier_head_sizes:
            earlier = linear(features, self.earlier["head/weight"], self.earlier["head/bias"])
            by_head = earlier.split(self.earlier_head_sizes, dim=1)
            losses["smoothing"] = smoothing_loss(by_head, logits, self.config.temperature)
        return logits, losses

    def tensors(self) -> Tensors:
        return {name: tensor for name, tensor in super().tensors().items() if not name.startswith("auxiliary")}


@register_method("cprompt", CPromptConfig)
class CPrompt(SelectingMethod[CPromptConfig]):
    """Its query and its feature are both taken before the final LayerNorm."""

    feature_rows = ("head/weight", "keys")
    final_norm = False
    learner_class = CPromptLearner
    # Clipped, unlike the source: ViT-B's feature is 30 times as long before its LayerNorm, and plain SGD diverges.
    recipe = Recipe(epochs=18, optimizer="sgd", learning_rate=0.01, weight_decay=5e-4, augmentation="zoom")

    def encode_under(self, pixel_values: Tensor, tasks: Tensor) -> Tensor:
        return _encode(self.backbone, pixel_values, self.layers, self.stacked("prompt")[tasks])

    def affinity(self, pixel_values: Tensor) -> Tensor:
        scores = cosines(self.encode(pixel_values), self.stacked("keys"))
        return best_by_owner(scores, self.index.task_ids(), len(self.tasks))


def smoothing_loss(earlier_heads: Sequence[Tensor], current: Tensor, temperature: float) -> Tensor:
    """Where an earlier head's top logit reaches the current head's, its softmax is drawn to a flatter copy."""
    losses = []
    for logits in earlier_heads:
        outbids = logits.amax(dim=1, keepdim=True) >= current.amax(dim=1, keepdim=True)
        losses.append(F.cross_entropy(logits, torch.where(outbids, logits / temperature, logits).softmax(1).detach()))
    return torch.stack(losses).mean()


def _encode(backbone: Backbone, pixel_values: Tensor | None, layers: Sequence[int], prompts: Tensor) -> Tensor:
    """With `prompts` [images, layers, length, width] as tokens."""
    tokens = {layer: PromptTokens(prompts[:, place]) for place, layer in enumerate(layers)}
    return backbone.image(pixel_values, tokens, final_norm=False)
