"""DualPrompt (Wang et al., 2022), alone and with prompt gradient projection (Qiao et al., 2024)."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...backbones.prompts import Prefix
from ...classifiers.class_sums import cosines
from ...data.passes import TaskData
from ...state.task import Task
from ...utils.settings import Count, Fraction, Index, Weight
from ...utils.tensors import Tensors
from ..base import Batch, Learner
from ..config import Recipe
from ..probes import linear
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


@dataclass(kw_only=True)
class DualPromptPGPConfig(DualPromptConfig):
    """DualPrompt-PGP (Qiao et al., 2024): DualPrompt, whose gradients avoid the directions that earlier images use.

    It also takes the settings of `DualPromptConfig`.

    Attributes:
        protected_share: How much of each task's attention queries, by squared length, the avoided directions must
            span. A higher share protects earlier tasks more, and leaves later ones less room.
        recorded_images: The most images of a task from which those directions are computed.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, DualPromptPGPConfig(protected_share=0.7))
    """

    protected_share: Fraction = 0.5
    recorded_images: Count = 768


class ProjectedLearner(DualPromptLearner):
    def __init__(self, method: "DualPromptPGP", task: Task) -> None:
        super().__init__(method, task)
        for layer, basis in method.bases().items():
            self.register_buffer(f"basis_{layer}", basis, persistent=False)  # U: [width, directions]

    def prefixes(self) -> dict[int, Prefix]:
        """The same values, but a key's gradient G becomes G - GUUᵀ, in any training loop."""
        prefixes = super().prefixes()
        for layer, (key, value, _) in prefixes.items():
            basis = self.get_buffer(f"basis_{layer}")
            prefixes[layer] = Prefix(key - linear(linear(key - key.detach(), basis.T), basis), value)
        return prefixes


@register_method("dualprompt-pgp", DualPromptPGPConfig)
class DualPromptPGP(DualPrompt):
    """Each prompted layer's basis is needed only to learn, so it stays in `memory`."""

    config: DualPromptPGPConfig
    learner_class = ProjectedLearner
    recipe = replace(DualPrompt.recipe, epochs=20)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        assert isinstance(learner, ProjectedLearner)
        rows = torch.linspace(0, len(data) - 1, min(len(data), self.config.recorded_images)).round().long().tolist()
        width = self.backbone.image.width
        moments = torch.zeros(len(self.layers), width, width, dtype=torch.float64)
        for queries in data.stream(lambda pixels, _: self._attention_queries(learner.prefixes(), pixels), rows):
            moments += torch.einsum("nlti,nltj->lij", queries, queries)
        for (layer, basis), moment in zip(self.bases().items(), moments, strict=True):
            self.memory[f"basis/layer_{layer}"] = extended(basis, moment, self.config.protected_share)
        return super().end_task(task, data, learner)

    def bases(self) -> dict[int, Tensor]:
        empty = torch.empty(self.backbone.image.width, 0)
        return {layer: self.memory.get(f"basis/layer_{layer}", empty) for layer in self.layers}

    def _attention_queries(self, prefixes: dict[int, Prefix], pixel_values: Tensor) -> Tensor:
        """[images, layers, tokens, width], of each clip's first frame alone, so that all count alike."""
        encoder = self.backbone.image
        recorded = []

        def record(layer: int, hidden: Tensor) -> Prefix:
            recorded.append(encoder.attention_queries(layer, hidden))
            return prefixes[layer]

        frames = pixel_values[:, 0] if pixel_values.ndim == 5 else pixel_values
        encoder(frames, {layer: partial(record, layer) for layer in prefixes})
        return torch.stack(recorded, dim=1)


def extended(basis: Tensor, moment: Tensor, share: float) -> Tensor:
    """`basis` and the fewest further directions with which it spans `share` of the second `moment` [width, width]."""
    outside = torch.eye(len(moment)).double() - basis.double() @ basis.double().T
    masses, directions = (part.flip(-1) for part in torch.linalg.eigh(outside @ moment @ outside))  # largest first
    unspanned = masses.sum() - (masses.cumsum(0) - masses)  # before each direction is added
    needed = int((unspanned > (1 - share + 1e-6) * moment.trace()).sum())
    return torch.cat([basis, directions[:, :needed].float()], dim=1)
