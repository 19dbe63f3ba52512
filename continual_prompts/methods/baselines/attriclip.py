"""AttriCLIP (Wang et al., 2023): each image picks a few attribute prompts, which precede every class name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...backbones.text import TextEncoder, Tokens
from ...classifiers.class_sums import cosines
from ...data.passes import TaskData
from ...state.task import Task
from ...utils.devices import rows_at
from ...utils.settings import Count, Weight
from ...utils.tensors import Tensors
from ..base import Batch, Learner
from ..config import PoolConfig, Recipe
from ..registry import register_method
from ..text_prompts import TextMethodConfig, TextPromptMethod, text_cosines


@dataclass(kw_only=True)
class AttriCLIPConfig(PoolConfig, TextMethodConfig):
    """AttriCLIP (Wang et al., 2023): each image picks a few learned prompts, which precede every class name.

    It needs a `CLIPModel`. Predicting encodes every class name for every image, so it slows as classes are added.

    Attributes:
        pool_size: The number of attributes, each a key and a prompt. All tasks train them.
        prompt_length: The tokens of each prompt.
        selected: The number of attributes that an image takes: those whose keys are nearest to it.
        matching_weight: The weight of the loss that draws the selected keys to the image.
        diversity_weight: The weight of the loss that keeps the prompts' meanings apart.
        class_texts: Words for classes whose names say nothing, such as {"n01440764": "tench"}.

    Raises:
        ValueError: If `selected` is above `pool_size`.

    Example:
        >>> base = AutoModel.from_pretrained("openai/clip-vit-base-patch32")
        >>> model = get_continual_model(base, AttriCLIPConfig(pool_size=20, selected=2))
    """

    prompt_length: Count = 12
    selected: Count = 3
    matching_weight: Weight = 0.7
    diversity_weight: Weight = 0.3

    def check_base(self, backbone: Backbone) -> None:
        if not backbone.text.packs:
            raise ValueError("AttriCLIP encodes every name for every image, which only a CLIPModel can do in time.")


class AttriCLIPLearner(Learner):
    reads_pixels = False

    def __init__(self, method: "AttriCLIP", task: Task) -> None:
        super().__init__()
        config = self.config = method.config
        self.names = method.name_tokens(task)
        keys = 0.02 * torch.randn(config.pool_size, method.backbone.image.feature_size)
        prompts = 0.02 * torch.randn(config.pool_size, config.prompt_length, method.backbone.text.width)
        self.keys = nn.Parameter(method.inherited("keys", keys))
        self.prompts = nn.Parameter(method.inherited("prompts", prompts))

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        config = self.config
        features = batch.features(backbone)
        nearest = cosines(features, self.keys).topk(config.selected)
        logits = _logits(backbone.text, features, self.prompts, nearest.indices, self.names)
        meanings = backbone.text.all_pairs(self.prompts, [[]])[:, 0]  # of each prompt before no name
        overlap = cosines(meanings, meanings).abs().triu(1).sum() / max(1, math.comb(config.pool_size, 2))
        matching = config.matching_weight * (1 - nearest.values).mean()
        return logits, batch.losses(logits, matching=matching, diversity=config.diversity_weight * overlap)


@register_method("attriclip", AttriCLIPConfig)
class AttriCLIP(TextPromptMethod[AttriCLIPConfig]):
    recipe = Recipe(epochs=10, batch_size=32, optimizer="sgd", learning_rate=0.001, max_grad_norm=None)

    @property
    def context_length(self) -> int:
        return self.config.selected * self.config.prompt_length

    def begin_task(self, task: Task, data: TaskData) -> Learner:
        return AttriCLIPLearner(self, task)

    def classify(self, pixel_values: Tensor) -> Tensors:
        features = self.encode(pixel_values)
        newest = self.task_tensors[-1]
        chosen = cosines(features, newest.get_buffer("keys")).topk(self.config.selected).indices
        logits = _logits(self.backbone.text, features, newest.get_buffer("prompts"), chosen, self.stored_names())
        return {"logits": self.best_by_class(logits)}


def _logits(encoder: TextEncoder, features: Tensor, prompts: Tensor, chosen: Tensor, names: Sequence[Tokens]) -> Tensor:
    """Images that have `chosen` [images, selected] the same prompts, in the same order, share their texts."""
    choices, of_image = chosen.unique(dim=0, return_inverse=True)
    texts = encoder.all_pairs(rows_at(prompts, choices).flatten(1, 2), names)
    return encoder.logit_scale * text_cosines(features, rows_at(texts, of_image))
