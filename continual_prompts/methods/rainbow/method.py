"""RainbowPrompt from task to task: what is stored, and how it predicts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...backbones.backbone import Backbone
from ...backbones.prompts import Prefix
from ...classifiers.class_sums import cosines
from ...data.passes import TaskData
from ...state.task import Task
from ...utils.tensors import Tensors
from ..base import Learner
from ..config import Recipe
from ..probes import CosineHead, LinearHead
from ..registry import register_method
from ..visual_prompts import SelectingMethod
from .config import RainbowPromptConfig
from .evolver import Evolver
from .learner import RainbowLearner


@register_method("rainbow", RainbowPromptConfig)
class RainbowPrompt(SelectingMethod[RainbowPromptConfig]):
    """Each task stores its evolved `prompt` and its `gates`; the paper's classifier adds a `key` and a head.

    The base prompts and the evolver are needed only to learn, so they stay in `memory`.
    """

    reads_queries = True
    exports_to_onnx = True

    def __init__(self, config: RainbowPromptConfig, backbone: Backbone) -> None:
        super().__init__(config, backbone)
        self.depth = backbone.image.depth
        self.width = backbone.image.width
        if config.layers and max(config.layers) >= self.depth:
            raise ValueError(f"layers counts from 0 to {self.depth - 1} in this model, and has {max(config.layers)}.")

    @property
    def recipe(self) -> Recipe:
        if self.config.uses_own_classifier:
            return Recipe(epochs=20, learning_rate=0.00375)  # as long and as fast as the authors'
        if self.config.adapt_every_task:
            is_first = self._query_task is None  # its change counts most, so it is worth more steps
            return Recipe(min_steps=30 if is_first else 15, max_steps=2000, wanted_steps=128 if is_first else 0)
        # The first task's prompt makes every query. The later ones only give second opinions, so they train less.
        if self.task_tensors:
            return Recipe(epochs=2, min_steps=15, max_steps=1000)
        is_trusted = self.state.classifier and self.state.classifier.main.trusts_first_prompt
        return Recipe(max_steps=2000, wanted_steps=128 if is_trusted else 0)

    def begin_task(self, task: Task, data: TaskData) -> Learner | None:
        if len(task.class_names) == 1:
            return None
        config = self.config
        no_prompts = torch.empty(self.depth, 0, config.prompt_length, self.width)
        head = LinearHead(len(task.class_names), self.width) if config.uses_own_classifier else CosineHead(task, data)
        earlier_prompts = self.memory.get("base_prompts", no_prompts)
        if self._query_task is not None:  # other layers would move the features at a stroke
            open_layers = self.stacked("gates")[self._query_task].nonzero().flatten()
            config = replace(config, layers=tuple(open_layers.tolist()))
        return RainbowLearner(config, self._evolver(), earlier_prompts, data.queries, head)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        gates = torch.zeros(1, self.depth, dtype=torch.bool)
        if not isinstance(learner, RainbowLearner):  # nothing was trained, so the previous prompt serves
            if self.task_tensors:
                return {name: self.task_tensors[-1].get_buffer(name) for name in ("prompt", "gates")}
            return {"prompt": torch.zeros(1, self.depth, self.config.prompt_length, self.width), "gates": gates}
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
        prefixes = {layer: Prefix.halves(prompts[:, layer], log_gates[:, layer]) for layer in range(self.depth)}
        return self.backbone.image(pixel_values, prefixes)

    def affinity(self, pixel_values: Tensor) -> Tensor:
        return cosines(self.encode(pixel_values), self.stacked("key"))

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

    def _evolver(self) -> Evolver:
        evolver = Evolver(self.depth, self.width, self.config)
        if "base_prompts" in self.memory:
            evolver.load_state_dict({name: self.memory[f"evolver/{name}"] for name in evolver.state_dict()})
        return evolver
