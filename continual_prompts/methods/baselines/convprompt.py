"""ConvPrompt (Roy et al., 2024): each task adds convolutions, which make prefixes out of maps that all tasks share."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...backbones.prompts import Prefix
from ...classifiers.class_sums import cosines
from ...state.task import Task
from ...utils.modules import TensorGroup
from ...utils.settings import Count, Fraction, Weight
from ...utils.tensors import Tensors
from ..base import Batch, Learner
from ..config import MethodConfig, Recipe
from ..probes import LinearHead
from ..registry import register_method
from ..visual_prompts import LayersConfig, VisualPromptMethod

GENERATORS = ("kernels", "biases", "keys")  # each task adds rows to these
ANCHORED = ("maps", "hidden/weight", "hidden/bias", "output/weight", "output/bias")  # shared, and held near their past


@dataclass(kw_only=True)
class ConvPromptConfig(LayersConfig):
    """ConvPrompt (Roy et al., 2024): convolutions make an image's prefixes out of maps that all tasks share.

    Each task adds convolutions of its own, which are called generators.

    Attributes:
        prefix_length: The rows that a prefix adds to a layer's attention keys. It adds as many to the values.
        kernel_size: The edge of a generator's convolutions.
        layers: The layers to prompt, counted from 0. By default 0 to 6.
        generators: The number that the first task adds. A later one adds `generators` × (1 - `similarity`), and at
            least one.
        similarity: How alike the next task is to the earlier ones, from 0 to 1. The paper asks a language model.
            Here you set it, on `model.config` before any task.
        drift_weight: The weight of the L1 loss that holds the shared parts near their values before the task.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, ConvPromptConfig(generators=3, similarity=0.8))
    """

    usual_layers = range(7)
    adjustable = (*MethodConfig.adjustable, "similarity")

    prefix_length: Count = 20
    kernel_size: Count = 17
    generators: Count = 5
    similarity: Fraction = 0.5
    drift_weight: Weight = 0.01


class ConvPromptLearner(Learner):
    def __init__(self, method: "ConvPrompt", task: Task) -> None:
        super().__init__()
        config = self.config = method.config
        encoder = method.backbone.image
        edge = config.kernel_size
        self.layers = method.layers
        self.is_first = task.index == 0
        width = encoder.width
        key_size = encoder.width // 4
        maps = (len(self.layers), 2, encoder.heads)
        count = config.generators if self.is_first else max(1, math.ceil(config.generators * (1 - config.similarity)))
        self.kernels = nn.Parameter(torch.empty(count, *maps, edge, edge).uniform_(-1 / edge, 1 / edge))
        self.biases = nn.Parameter(torch.zeros(count, *maps))
        keys = [nn.init.orthogonal_(torch.empty(count, key_size)) for _ in self.layers]
        self.keys = nn.Parameter(torch.stack(keys, dim=1))
        sizes = (config.prefix_length + edge - 1, width // encoder.heads + edge - 1)
        self.maps = nn.Parameter(2 * torch.rand(*maps, *sizes) - 1)
        self.norms = nn.Parameter(encoder.norms())
        self.hidden = nn.Linear(width, width // 2)  # with `output`, the projector
        self.output = nn.Linear(width // 2, key_size)
        own = super().tensors()
        for name in (*ANCHORED, "norms"):
            own[name].data = method.inherited(name, own[name].data)
        earlier = {name: own[name][:0] for name in GENERATORS} if self.is_first else method.left_by(task.index - 1)
        self.earlier = TensorGroup(earlier, method.backbone.device)
        self.head_norm = nn.LayerNorm(width)
        self.head = LinearHead(len(task.class_names), width)

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        own = super().tensors()
        state = own | {name: torch.cat([self.earlier[name], own[name]]) for name in GENERATORS}
        logits = self.head(self.head_norm(_encode(backbone, batch.pixel_values, self.layers, state)))
        losses = batch.losses(logits)
        if not self.is_first:
            drift = torch.stack([(own[name] - self.earlier[name]).abs().sum() for name in ANCHORED]).sum()
            losses["drift"] = self.config.drift_weight * drift
        return logits, losses

    def relative_rate(self, parameter_name: str) -> float:
        return 0.005 if parameter_name == "norms" and not self.is_first else 1.0

    def tensors(self) -> Tensors:
        """The head takes in its LayerNorm's gain and bias, so that all heads read the same normalised feature."""
        own = super().tensors()
        gain = own.pop("head_norm/weight")
        bias = own.pop("head_norm/bias")
        return own | {"head/weight": self.head.weight * gain, "head/bias": self.head(bias)}


@register_method("convprompt", ConvPromptConfig)
class ConvPrompt(VisualPromptMethod[ConvPromptConfig]):
    """It has no query pass. It trains copies of the backbone's LayerNorms, as `norms`."""

    learner_class = ConvPromptLearner
    recipe = Recipe(epochs=10, batch_size=128, learning_rate=0.005, rate_batch_size=256, augmentation="zoom")

    def encode_under(self, pixel_values: Tensor, tasks: Tensor) -> Tensor:
        features = pixel_values.new_empty(len(tasks), self.backbone.image.width)
        for task in tasks.unique().tolist():  # each has LayerNorms of its own
            own = _encode(self.backbone, pixel_values[tasks == task], self.layers, self.left_by(task))
            features[tasks == task] = F.layer_norm(own, own.shape[1:])
        return features

    def left_by(self, task: int) -> Tensors:
        """The shared tensors after `task`, and the generators up to it."""
        so_far = list(self.task_tensors)[: task + 1]
        generators = {name: torch.cat([tensors.get_buffer(name) for tensors in so_far]) for name in GENERATORS}
        return generators | {name: so_far[-1].get_buffer(name) for name in (*ANCHORED, "norms")}


def generate(maps: Tensor, kernels: Tensor, biases: Tensor) -> Tensor:
    """Maps [layers, 2, heads, *plane], each under its own kernel -> [generators, layers, rows, width]."""
    by_map = kernels.flatten(1, 3).transpose(0, 1).flatten(0, 1).unsqueeze(1)
    planes = F.conv2d(maps.flatten(0, 2), by_map, groups=maps.shape[:3].numel()).unflatten(0, (*maps.shape[:3], -1))
    planes = planes.movedim(3, 0) + biases[..., None, None]  # [generators, layers, 2, heads, rows, head width]
    return planes.transpose(3, 4).flatten(4).flatten(2, 3)


def _encode(backbone: Backbone, pixel_values: Tensor | None, layers: tuple[int, ...], state: Tensors) -> Tensor:
    outputs = generate(state["maps"], state["kernels"], state["biases"])
    generated = []

    def prefix(place: int, hidden: Tensor) -> Prefix:
        projected = F.linear(backbone.image.summary(hidden), state["hidden/weight"], state["hidden/bias"]).relu()
        query = F.linear(projected, state["output/weight"], state["output/bias"]).float()
        weights = cosines(query, state["keys"][:, place])
        generated.append(torch.einsum("ng,grd->nrd", weights, outputs[:, place]))
        return Prefix.halves(torch.stack(generated[-2:]).sum(dim=0))  # with the previous layer's

    prompts = {layer: partial(prefix, place) for place, layer in enumerate(layers)}
    return backbone.image.with_norms(state["norms"])(pixel_values, prompts)
