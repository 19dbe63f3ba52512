from dataclasses import dataclass
from typing import Any, Literal

from ...backbones.backbone import Backbone
from ...backbones.lora import has_adapter
from ...utils.settings import Count, Fraction, Index, Positive, Weight
from ..config import ClassifierName, MethodConfig


@dataclass(kw_only=True)
class RainbowPromptConfig(MethodConfig):
    """RainbowPrompt evolves the base prompts of all tasks so far into one prompt for the new task.

    This is the default method. It also takes the settings of `MethodConfig`. Symbols and equations are the paper's.

    Attributes:
        classifier: By default "gaussian".
        lora_rank: By default 8, but 0 with classifier="paper" or a base model that has an adapter of its own.
        adapt_every_task: By default true with classifier="gaussian". One prompt then serves every image.
        prompt_length: L_p, the rows of a prompt. Half are keys and half are values.
        projection_dim: D_p, the width in which prompts attend to each other.
        alignment_dim: D_n, the width of the alignment network.
        task_conditioning: "rows" weights each row, "literal" follows the paper's formula, "off" skips the step.
        task_level: The task-level transformation (eq. 2).
        feature_level: The feature-level transformation (eq. 3).
        alignment: The task-guided alignment (eq. 4).
        layers: The layers to prompt, counted from 0, in place of the learned gate.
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
        ValueError: If a value is out of its range, `prompt_length` is odd, or `layers` is empty.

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
            "patch_dropout": 0.0 if self.uses_own_classifier else 0.5,
        }
