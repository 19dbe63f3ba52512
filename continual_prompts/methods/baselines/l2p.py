"""L2P (Wang et al., 2022): each image picks a few prompts from one pool, which all tasks train."""

from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...backbones.prompts import PromptTokens
from ...classifiers.class_sums import cosines
from ...state.task import Task
from ...utils.devices import rows_at
from ...utils.settings import Count, Weight
from ...utils.tensors import Tensors
from ..base import Batch
from ..config import PoolConfig, Recipe
from ..registry import register_method
from ..visual_prompts import PromptLearner, SelectingMethod, query_of, token_count


@dataclass(kw_only=True)
class L2PConfig(PoolConfig):
    """L2P (Wang et al., 2022): each image picks a few prompts from one pool, which all tasks train.

    Attributes:
        pool_size: The number of prompts in the pool, each with a key.
        prompt_length: The tokens of each prompt. By default the paper's 10 on a `ViTModel`, and otherwise 1.
        selected: The number of prompts that an image takes: those whose keys are nearest to its unprompted feature.
        matching_weight: The weight of the loss that draws the selected keys to that feature.

    Raises:
        ValueError: If `selected` is above `pool_size`.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, L2PConfig(pool_size=20, selected=5))
    """

    prompt_length: Count | None = None
    selected: Count = 4
    matching_weight: Weight = 1.0

    def defaults(self, backbone: Backbone) -> dict[str, Any]:
        return {"prompt_length": token_count(backbone, paper=10, safe=1)}


class L2PLearner(PromptLearner[L2PConfig]):
    def __init__(self, method: "L2P", task: Task) -> None:
        super().__init__(method, task)
        size = self.config.pool_size
        length = cast(int, self.config.prompt_length)
        self.pool = nn.Parameter(method.inherited("pool", 0.01 * torch.rand(1, size, length, self.width)))
        self.keys = nn.Parameter(method.inherited("keys", 0.01 * torch.rand(1, size, self.width)))

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        nearest = cosines(query_of(backbone, batch.pixel_values), self.keys[0]).topk(self.config.selected)
        logits = self.head(_encode(backbone, batch.pixel_values, rows_at(self.pool[0], nearest.indices)))
        return logits, batch.losses(logits, matching=-self.config.matching_weight * nearest.values.sum(dim=1).mean())

    def schedule(self, share: float) -> float:
        return 1.0


@register_method("l2p", L2PConfig)
class L2P(SelectingMethod[L2PConfig]):
    selects_tasks = False
    learner_class = L2PLearner
    recipe = Recipe(epochs=5, batch_size=128, learning_rate=0.03, rate_batch_size=256, augmentation="zoom")

    def encode_under(self, pixel_values: Tensor, tasks: Tensor) -> Tensor:
        affinity = F.cosine_similarity(self.encode(pixel_values).unsqueeze(1), self.stacked("keys")[tasks], dim=-1)
        return self._encode_by(pixel_values, tasks, affinity)

    def affinity(self, pixel_values: Tensor) -> Tensor:
        return cosines(self.encode(pixel_values), self.stacked("keys")[-1])

    def classify_by(self, pixel_values: Tensor, affinity: Tensor) -> Tensor:
        return self.head_logits(self._encode_by(pixel_values, self.newest_task(pixel_values), affinity))

    def vote(self, affinity: Tensor) -> Tensor:
        return affinity.topk(self.config.selected).indices.flatten().bincount(minlength=affinity.shape[1]).float()

    def _encode_by(self, pixel_values: Tensor, tasks: Tensor, affinity: Tensor) -> Tensor:
        prompts = self.stacked("pool")[tasks.unsqueeze(1), affinity.topk(self.config.selected).indices]
        return _encode(self.backbone, pixel_values, prompts)


def _encode(backbone: Backbone, pixel_values: Tensor | None, prompts: Tensor) -> Tensor:
    """With `prompts` [images, selected, length, width] as tokens. The feature is the mean of their outputs."""
    tokens = PromptTokens(prompts.flatten(1, 2))
    return backbone.image(pixel_values, {0: tokens}, read=backbone.image.prompt_slice(tokens))
