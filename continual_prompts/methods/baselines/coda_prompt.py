"""CODA-Prompt (Smith et al., 2023): an image's prefix is a weighted sum of components, of which each task adds some."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...state.task import Task
from ...utils.settings import Count, Weight
from ...utils.tensors import Tensors
from ..base import Batch
from ..config import Recipe
from ..registry import register_method
from ..visual_prompts import LayersConfig, PromptLearner, VisualPromptMethod, prefixes_at, query_of


@dataclass(kw_only=True)
class CodaPromptConfig(LayersConfig):
    """CODA-Prompt (Smith et al., 2023): an image's prefix is a weighted sum of learned components.

    Each task adds components of its own, and leaves the earlier ones frozen.

    Attributes:
        components: The number of components that each task adds. At most the width of the base model.
        prefix_length: The rows that a prefix adds to a layer's attention keys. It adds as many to the values.
        layers: The layers to prompt, counted from 0. By default 0 to 4.
        orthogonality_weight: The weight of the loss that keeps components orthogonal, the paper's μ. It is 0 in the
            authors' current code, where new components only start orthogonal.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, CodaPromptConfig(components=5, layers=(0, 1, 2)))
    """

    components: Count = 10
    prefix_length: Count = 4
    orthogonality_weight: Weight = 0.0

    def check_base(self, backbone: Backbone) -> None:
        if self.components > backbone.image.width:
            raise ValueError(f"components must be at most {backbone.image.width}, or they cannot be orthogonal.")


class Components(NamedTuple):
    prompts: Tensor  # [components, layers, rows × width]
    keys: Tensor  # [components, layers, width]
    attention: Tensor  # likewise

    def mixed(self, queries: Tensor, visible: Tensor | float = 1.0) -> Tensor:
        """Each image's prefixes [images, layers, rows, width], from the components that are `visible` to it."""
        weights = F.cosine_similarity(queries[:, None, None] * self.attention, self.keys, dim=-1)
        return torch.einsum("ncl,cld->nld", weights * visible, self.prompts).unflatten(-1, (-1, queries.shape[-1]))


class CodaLearner(PromptLearner[CodaPromptConfig]):
    def __init__(self, method: "CodaPrompt", task: Task) -> None:
        super().__init__(method, task)
        for name, frozen in method.components()._asdict().items():
            self.register_buffer(f"earlier_{name}", frozen, persistent=False)
            self.register_parameter(name, nn.Parameter(orthonormal_to(frozen, self.config.components)))

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        parts = ([self.get_buffer(f"earlier_{name}"), self.get_parameter(name)] for name in Components._fields)
        components = Components(*map(torch.cat, parts))
        prefixes = prefixes_at(self.layers, components.mixed(query_of(backbone, batch.pixel_values)))
        logits = self.head(backbone.image(batch.pixel_values, prefixes))
        if weight := self.config.orthogonality_weight:
            return logits, batch.losses(logits, orthogonality=weight * torch.stack([*map(overlap, components)]).sum())
        return logits, batch.losses(logits)

    def schedule(self, share: float) -> float:
        return math.cos(0.495 * math.pi * share)


@register_method("coda-prompt", CodaPromptConfig)
class CodaPrompt(VisualPromptMethod[CodaPromptConfig]):
    learner_class = CodaLearner
    recipe = Recipe(epochs=20, batch_size=128, learning_rate=0.001, max_grad_norm=None, augmentation="zoom")

    def encode_under(self, pixel_values: Tensor, tasks: Tensor) -> Tensor:
        components = self.components()
        owners = torch.arange(len(components.keys), device=tasks.device) // self.config.components
        rows = components.mixed(self.encode(pixel_values), (owners <= tasks.unsqueeze(1)).unsqueeze(-1))
        return self.backbone.image(pixel_values, prefixes_at(self.layers, rows))

    def components(self) -> Components:
        if self.task_tensors:
            return Components(*map(self.stacked, Components._fields))
        none = torch.empty(0, len(self.layers), self.backbone.image.width)
        return Components(none.repeat(1, 1, 2 * self.config.prefix_length), none, none)


def orthonormal_to(earlier: Tensor, count: int) -> Tensor:
    """`count` random unit rows for each layer, orthogonal to each other and to as many `earlier` ones as can be."""
    rows = torch.cat([earlier.cpu(), torch.randn(count, *earlier.shape[1:])])[-earlier.shape[-1] :]
    return torch.linalg.qr(rows.permute(1, 2, 0)).Q.permute(2, 0, 1)[-count:].contiguous()


def overlap(rows: Tensor) -> Tensor:
    """mean((XXᵀ - I)²) of each layer's rows, summed over the layers."""
    products = torch.einsum("ald,bld->lab", rows, rows)
    return (products - torch.eye(len(rows), device=rows.device)).square().mean(dim=(1, 2)).sum()
