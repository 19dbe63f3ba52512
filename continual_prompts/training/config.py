"""How to train."""

import math
from dataclasses import dataclass, fields, replace

import torch

from ..data.images.preprocessing import Augmentation
from ..methods.config import Recipe
from ..utils.devices import DTYPES, Precision, quickest_dtype
from ..utils.settings import Count, Index, Positive, Settings


@dataclass(kw_only=True)
class TrainingConfig(Settings):
    """How a `ContinualTrainer` trains. A setting that is left out comes from the method's own defaults, its recipe.

    Attributes:
        epochs: Exactly this many passes over each task. Otherwise the recipe's, within its least and most steps.
        steps: Exactly this many optimiser steps for each task, in place of `epochs`.
        batch_size: Images in each forward pass of each process.
        learning_rate: The optimiser's highest rate. For most methods it falls to 0 along a cosine.
        lora_learning_rate: The same for a LoRA.
        augmentation: "none", "flip" (left to right), "zoom" (a random resized crop), or "crop" for both.
        seed: With the data and the settings, it decides the result: exactly on a CPU, up to rounding on a GPU.
        precision: Of training steps: "fp32", "bf16" or "fp16". "auto" follows the `Accelerator`, else the hardware.
        gradient_accumulation_steps: Forward passes in each optimiser step. By default, the `Accelerator`'s.
        gradient_checkpointing: Less memory, for about a third more time.
        compile: Whether training steps run the backbone's layers through `torch.compile`.
        max_grad_norm: The gradient's norm is clipped to this.
        checkpoint_dir: Where to keep checkpoints. A task that finds its own there resumes from it.
        checkpoint_steps: Optimiser steps between checkpoints.

    Raises:
        ValueError: If a value is out of its range, or both `epochs` and `steps` are set.

    Example:
        ```python
        trainer = ContinualTrainer(model, TrainingConfig(epochs=2, augmentation="none"))
        ```
    """

    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Count | None = None
    learning_rate: Positive | None = None
    lora_learning_rate: Positive = 0.001
    augmentation: Augmentation | None = None
    seed: Index = 0
    precision: Precision = "auto"
    gradient_accumulation_steps: Count | None = None
    gradient_checkpointing: bool = False
    compile: bool = False
    max_grad_norm: Positive | None = None
    checkpoint_dir: str | None = None
    checkpoint_steps: Count = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epochs and self.steps:
            raise ValueError("Set epochs or steps, not both.")

    def applied_to(self, recipe: Recipe) -> Recipe:
        given = {field.name: getattr(self, field.name, None) for field in fields(recipe)}
        recipe = replace(recipe, rate_batch_size=None) if self.learning_rate else recipe
        return replace(recipe, **{name: value for name, value in given.items() if value is not None})

    def step_count(self, recipe: Recipe, images: int, images_per_step: int) -> int:
        steps = (self.epochs or recipe.epochs) * math.ceil(images / images_per_step)
        if self.steps or self.epochs:
            return self.steps or steps
        steps = max(steps, min(2 * steps, recipe.wanted_steps))
        return max(min(steps, recipe.max_steps or steps), recipe.min_steps)


def checked_config(config: object) -> TrainingConfig:
    if not isinstance(config, TrainingConfig | None):
        raise TypeError(f"config must be a continual_prompts.TrainingConfig, and is a {type(config).__name__}.")
    return config or TrainingConfig()


def training_dtype(precision: Precision, launched_with: str, device: torch.device) -> torch.dtype:
    return DTYPES.get(precision) or DTYPES.get(launched_with) or quickest_dtype(device)
