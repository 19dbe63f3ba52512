"""RainbowPrompt: Diversity-Enhanced Prompt-Evolving for Continual Learning."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..backbones.lora import has_adapter
from ..backbones.prompts import Prefix
from ..data.passes import TaskData
from ..state.task import Task
from ..utils.devices import send
from ..utils.settings import Count, Fraction, Index, Positive, Weight
from ..utils.tensors import Tensors, from_group
from .base import Batch, Learner
from .config import ClassifierName, MethodConfig, Recipe, adapting_recipe
from .probes import CosineHead, LinearHead
from .registry import register_method
from .visual_prompts import SelectingMethod

LOGIT_BOUND = 6.0  # the sparsity loss has no floor, so unbounded logits would close every gate in the end
INITIAL_LOGIT = 3.0  # open, so that a task too short to move the gates loses few layers to chance


@dataclass(kw_only=True)
class RainbowPromptConfig(MethodConfig):
    """RainbowPrompt evolves the base prompts of all tasks so far into one prompt for the new task.

    It also takes the settings of `MethodConfig`. Symbols and equations are the paper's.

    Attributes:
        classifier: By default "gaussian".
        lora_rank: By default 8, but 0 with classifier="paper" or a base model that has an adapter of its own.
        adapt_every_task: By default true with classifier="gaussian". One prompt then serves every image.
        patch_features: By default true with classifier="gaussian".
        prompt_length: L_p, the rows of a prompt. Half are keys and half are values.
        projection_dim: D_p, the width in which prompts attend to each other.
        alignment_dim: D_n, the width of the alignment network.
        task_conditioning: "rows" weights each row, "literal" follows the paper's formula, "off" skips the step.
        task_level: The task-level transformation (eq. 2).
        feature_level: The feature-level transformation (eq. 3).
        alignment: The task-guided alignment (eq. 4).
        layers: The layers to prompt, counted from 0, in place of the learned gate.
            With `adapt_every_task`, the gate chooses among the upper half.
        soft_gate_share: The share of a task's steps before the layers are drawn.
        gate_rate: The gates' learning rate, as a multiple of the prompts'.
        gate_temperature: τ of the Gumbel-softmax (eq. 6).
        sparsity_weight: λ_s, the weight of the loss that closes gates (eq. 7).
        matching_weight: λ_m, the weight of the loss that draws a task's embedding to its images (eq. 7).
        warm_start: Whether a task's base prompt starts as the previous task's, and not at random.
        sampled_tasks: The most earlier base prompts that a training step evolves. The stored prompt has them all.
        patch_dropout: The share of an image's patches that training steps leave out. By default half,
            but none with classifier="paper".

    Raises:
        ValueError: If `prompt_length` is odd, or `layers` is empty.

    Example:
        ```python
        model = get_continual_model(base, RainbowPromptConfig(image_size=112))
        ```
    """

    classifier: ClassifierName = "gaussian"
    lora_rank: Index | None = None
    prompt_length: Count = 20
    projection_dim: Count = 96
    alignment_dim: Count = 56
    task_conditioning: Literal["rows", "literal", "off"] = "rows"
    task_level: bool = True
    feature_level: bool = True
    alignment: bool = True
    layers: tuple[Index, ...] | None = None
    soft_gate_share: Fraction = 0.3
    gate_rate: Positive = 3.0
    gate_temperature: Positive = 0.5
    sparsity_weight: Weight = 0.01
    matching_weight: Weight = 0.01
    warm_start: bool = True
    sampled_tasks: Count = 19
    patch_dropout: Fraction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt_length % 2:
            raise ValueError(f"prompt_length must be even, to split into keys and values, not {self.prompt_length}.")
        if self.layers == ():
            raise ValueError("layers must list at least one layer, or be left out for the learned gate.")

    def defaults(self, backbone: Backbone) -> dict[str, Any]:
        return {
            "lora_rank": 0 if self.uses_own_classifier or has_adapter(backbone.image) else 8,
            "adapt_every_task": self.classifier == "gaussian",
            "patch_features": self.classifier == "gaussian",
            "glance_size": self.usual_glance_size(backbone) if self.classifier == "gaussian" else 0,
            "patch_dropout": 0.0 if self.uses_own_classifier else 0.5,
        }

    def check_base(self, backbone: Backbone) -> None:
        last = backbone.image.depth - 1
        if self.layers and max(self.layers) > last:
            raise ValueError(f"layers counts from 0 to {last} in this model, and has {max(self.layers)}.")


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
    """Section 3.2: turns the base prompts of all tasks so far into one prompt for the newest, in all layers."""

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


class Gate(nn.Module):
    """Section 3.3: learns which of the `layers` take a prompt. It is soft until `decide` draws the layers, once."""

    def __init__(self, layers: range, rate: float, temperature: float) -> None:
        super().__init__()
        self.layers = layers
        self.rate = rate
        self.temperature = temperature
        # Adam moves every parameter equally fast, so dividing by `rate` here multiplies the gates' learning rate.
        self.position = nn.Parameter(torch.full((len(layers),), math.atanh(INITIAL_LOGIT / LOGIT_BOUND) / rate))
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
            self.open_layers = tuple(self.layers[place] for place in drawn or [int(probabilities.argmax())])
        return self.open_layers

    def get_extra_state(self) -> Tensor:
        """The decision is part of the state dict, and so of checkpoints."""
        return torch.tensor(self.open_layers, dtype=torch.long)

    def set_extra_state(self, state: Tensor) -> None:
        self.open_layers = tuple(state.tolist())


class RainbowLearner(Learner):
    """Θ of eq. 7."""

    earlier_prompts: Tensor  # [layers, earlier tasks, rows, width], frozen
    mean_direction: Tensor  # of the task's unit queries

    def __init__(self, method: "RainbowPrompt", task: Task, data: TaskData) -> None:
        super().__init__()
        config = self.config = method.config
        depth, rows, width = method.prompt_shape
        self.evolver = Evolver(depth, width, config)
        classes = len(task.class_names)
        self.head = LinearHead(classes, width) if config.uses_own_classifier else CosineHead(task, data, width)
        earlier = method.memory.get("base_prompts", torch.empty(depth, 0, rows, width))
        is_first = earlier.shape[1] == 0
        if not is_first:
            self.evolver.load_state_dict(from_group("evolver", method.memory))
        self.register_buffer("earlier_prompts", earlier, persistent=False)
        queries = data.queries[:, :width]  # without any patch features
        self.register_buffer("mean_direction", F.normalize(queries).mean(dim=0), persistent=False)
        start = earlier[:, -1] if config.warm_start and not is_first else 2 * torch.rand(depth, rows, width) - 1
        self.base_prompt = nn.Parameter(start.clone())
        self.embedding = nn.Parameter(queries.mean(dim=0))  # a random start does not converge on small tasks
        self.fixed_layers = method.layers
        self.gate = (
            None if self.fixed_layers else Gate(method.candidate_layers, config.gate_rate, config.gate_temperature)
        )

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        config = self.config
        prompt = self.evolved_prompt()
        losses = {}
        if self.gate and not self.gate.open_layers:
            log_gates = zip(self.gate.layers, self.gate.log_gates().split(1), strict=True)
            prefixes = {layer: Prefix.halves(prompt[layer, None], log_gate) for layer, log_gate in log_gates}
            losses["sparsity"] = config.sparsity_weight * self.gate.sparsity_loss()
        else:
            prefixes = {layer: Prefix.halves(prompt[layer, None]) for layer in self.open_layers()}
        logits = self.head(backbone.image(batch.pixel_values, prefixes, config.patch_dropout if self.training else 0))
        losses |= batch.losses(logits)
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
        return self.gate.decide() if self.gate else self.fixed_layers


@register_method("rainbow", RainbowPromptConfig)
class RainbowPrompt(SelectingMethod[RainbowPromptConfig]):
    """Each task stores its evolved `prompt` and its `gates`; the paper's classifier adds a `key` and a head.

    The base prompts and the evolver are needed only to learn, so they stay in `memory`.
    """

    reads_queries = True
    takes_patch_features = True
    is_combinable = True
    exports_to_onnx = True

    @property
    def prompt_shape(self) -> tuple[int, int, int]:
        return self.backbone.image.depth, self.config.prompt_length, self.backbone.image.width

    @property
    def candidate_layers(self) -> range:
        """For the gate. In the lower layers, a prompt that serves every image does harm and slows learning."""
        depth = self.backbone.image.depth
        return range(depth // 2 if self.config.adapt_every_task else 0, depth)

    @property
    def layers(self) -> tuple[int, ...]:
        """Those that the next task must prompt. Without any, its gate chooses."""
        if self._query_task is None:
            return self.config.layers or ()
        gates = self.stacked("gates")[self._query_task]  # other layers would move the features at a stroke
        return tuple(gates.nonzero().flatten().tolist())

    @property
    def recipe(self) -> Recipe:
        if self.config.uses_own_classifier:
            return Recipe(epochs=20, learning_rate=0.00375)  # as long and as fast as the authors'
        if self.config.adapt_every_task:
            return adapting_recipe(is_first=self._query_task is None)
        # The first task's prompt makes every query. The later ones only give second opinions, so they train less.
        if self.task_tensors:
            return Recipe(epochs=2, min_steps=15, max_steps=1000)
        is_trusted = self.state.classifier and self.state.classifier.main.trusts_first_prompt
        return Recipe(max_steps=2000, wanted_steps=128 if is_trusted else 0)

    @property
    def step_cost(self) -> float:
        lowest = min([*self.layers, self.candidate_layers.start])  # where the gradient stops
        return (super().step_cost - lowest / self.backbone.image.depth) * (1 - (self.config.patch_dropout or 0))

    def begin_task(self, task: Task, data: TaskData) -> Learner | None:
        return RainbowLearner(self, task, data) if len(task.class_names) > 1 else None

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        gates = torch.zeros(1, self.backbone.image.depth, dtype=torch.bool)
        if not isinstance(learner, RainbowLearner):  # nothing was trained, so the previous prompt serves
            if self.task_tensors:
                return {name: self.task_tensors[-1].get_buffer(name) for name in ("prompt", "gates")}
            return {"prompt": torch.zeros(1, *self.prompt_shape), "gates": gates}
        base_prompts = torch.cat([learner.earlier_prompts, learner.base_prompt.unsqueeze(1)], dim=1)
        self.memory["base_prompts"] = base_prompts.cpu()
        # The evolver is large, and saved twice for undoing. Where it only starts the next task, half its bits will do.
        dtype = torch.bfloat16 if self.config.adapt_every_task else torch.float32
        for name, weight in learner.evolver.state_dict(prefix="evolver/").items():
            self.memory[name] = weight.to("cpu", dtype, copy=True)
        gates[0, list(learner.open_layers())] = True
        tensors = {"prompt": learner.evolved_prompt().unsqueeze(0), "gates": gates}
        if self.config.uses_own_classifier:
            tensors |= {"key": learner.embedding.unsqueeze(0), **learner.head.state_dict(prefix="head/")}
        return tensors

    def damped(self, tensors: Tensors, share: float) -> Tensors:
        if self._query_task is None:
            return tensors
        earlier = self.stacked("prompt")[self._query_task, None]
        return tensors | {"prompt": earlier.lerp(tensors["prompt"], share)}

    def encode_under(self, pixel_values: Tensor, tasks: Tensor) -> Tensor:
        prompts = self.stacked("prompt")[tasks]
        log_gates = self.stacked("gates")[tasks].float().log()
        prefixes = {layer: Prefix.halves(prompts[:, layer], gates) for layer, gates in enumerate(log_gates.unbind(1))}
        return self.backbone.image(pixel_values, prefixes, patch_features=self.config.patch_features)

    def vote(self, affinity: Tensor) -> Tensor:
        return affinity.mean(dim=0)

    def describe_task(self, task: Task) -> dict[str, Any]:
        prompt = self.stacked("prompt")[task.index]
        gates = self.stacked("gates")[task.index]
        return {"gates": gates.tolist(), "diversity": torch.linalg.matrix_norm(prompt[-1], "nuc").item()}  # figure 2

    @property
    def _query_task(self) -> int | None:
        """With `adapt_every_task`, the task whose prompt serves every image so far."""
        classifier = self.state.classifier
        return classifier.query_task if classifier and self.config.adapt_every_task else None
