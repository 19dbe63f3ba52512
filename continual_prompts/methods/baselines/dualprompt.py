"""DualPrompt (Wang et al., 2022): a general prefix that all tasks train, and an expert prefix for each."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...backbones.prompts import Prefix
from ...classifiers.class_sums import cosines
from ...state.task import Task
from ...utils.settings import Count, Index, Weight
from ...utils.tensors import Tensors
from ..base import Batch
from ..config import Recipe
from ..registry import register_method
from ..visual_prompts import LayersConfig, PromptLearner, SelectingMethod, prefixes_at, query_of


@dataclass(kw_only=True)
class DualPromptConfig(LayersConfig):
    """DualPrompt (Wang et al., 2022): a general prefix that all tasks train, and an expert prefix for each task.

    An image takes the expert prefix of the task whose learned key is nearest to its unprompted feature.

    Attributes:
        prefix_length: The rows that a prefix adds to a layer's attention keys. It adds as many to the values.
        layers: The layers to prompt, counted from 0. By default 0 to 4.
        general_layers: The first so many of `layers` take the general prefix, and the rest the task's own.
        matching_weight: The weight of the loss that draws the task's key to its images' unprompted features.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, DualPromptConfig(layers=(0, 1, 2), general_layers=1))
    """

    prefix_length: Count = 5
    general_layers: Index = 2
    matching_weight: Weight = 1.0

    def check_base(self, backbone: Backbone) -> None:
        if self.layers and self.general_layers >= len(self.layers):
            raise ValueError(f"general_layers must leave one of the {len(self.layers)} layers for the task's prefix.")


class DualPromptLearner(PromptLearner[DualPromptConfig]):
    def __init__(self, method: "DualPrompt", task: Task) -> None:
        super().__init__(method, task)
        first = 0.01 * torch.rand(1, len(self.layers), 2 * self.config.prefix_length, self.width)
        self.prompt = nn.Parameter(method.inherited("prompt", first))  # the general layers, then the expert ones
        self.key = nn.Parameter(0.01 * torch.rand(1, self.width))

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        logits = self.head(backbone.image(batch.pixel_values, self.prefixes()))
        if batch.labels is None:  # which spares the query's pass
            return logits, {}
        matching = -self.config.matching_weight * cosines(query_of(backbone, batch.pixel_values), self.key).mean()
        return logits, batch.losses(logits, matching=matching)

    def prefixes(self) -> dict[int, Prefix]:
        return prefixes_at(self.layers, self.prompt)

    def schedule(self, share: float) -> float:
        return 1.0


@register_method("dualprompt", DualPromptConfig)
class DualPrompt(SelectingMethod[DualPromptConfig]):
    learner_class: type[DualPromptLearner] = DualPromptLearner
    recipe = Recipe(epochs=5, batch_size=24, learning_rate=0.03, rate_batch_size=256, augmentation="zoom")

    def classify_by(self, pixel_values: Tensor, affinity: Tensor) -> Tensor:
        """Under the newest general prefix, and the selected task's expert prefix."""
        prompts = self.stacked("prompt")
        split = self.config.general_layers
        general = prefixes_at(self.layers[:split], prompts[-1:, :split])
        expert = prefixes_at(self.layers[split:], prompts[affinity.argmax(dim=1), split:])
        return self.head_logits(self.backbone.image(pixel_values, general | expert))
