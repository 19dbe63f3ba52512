"""The presets' method: a LoRA for each task and the Gaussian classifier, with no prompt."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..backbones.backbone import Backbone
from ..backbones.lora import has_adapter
from ..utils.settings import Index
from ..utils.tensors import Tensors
from .base import Method
from .config import ClassifierName, MethodConfig, Recipe, adapting_recipe
from .registry import register_method


@dataclass(kw_only=True)
class ContinualLoraConfig(MethodConfig):
    """Each task adds a LoRA to the base's upper layers, and the Gaussians of earlier classes follow the change.

    The presets use it. It works on any base, and has the settings of `MethodConfig` with these defaults.

    Attributes:
        classifier: Always "gaussian".
        lora_rank: By default 8, but 0 with a base that only gives features or has an adapter of its own.
            With 0, nothing trains.
        adapt_every_task: By default true if there is a LoRA.
        patch_features: By default true, unless the base only gives features.

    Raises:
        ValueError: With another classifier.

    Example:
        ```python
        model = get_continual_model(base, ContinualLoraConfig(image_size=168))
        ```
    """

    classifier: ClassifierName = "gaussian"
    lora_rank: Index | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classifier != "gaussian":
            raise ValueError(f'The method lora has no classifier="{self.classifier}". Choose a method such as rainbow.')

    def defaults(self, backbone: Backbone) -> dict[str, Any]:
        has_layers = backbone.image.depth > 0
        usual_rank = 8 if has_layers and not has_adapter(backbone.image) else 0
        rank = usual_rank if self.lora_rank is None else self.lora_rank
        glance_size = self.usual_glance_size(backbone) if rank else 0
        return {
            "lora_rank": rank,
            "adapt_every_task": rank > 0,
            "patch_features": has_layers,
            "glance_size": glance_size,
        }


@register_method("lora", ContinualLoraConfig)
class ContinualLora(Method[ContinualLoraConfig]):
    """It has no tensors of its own: the mode trains and keeps the LoRAs."""

    takes_patch_features = True
    is_combinable = True
    exports_to_onnx = True

    @property
    def recipe(self) -> Recipe:
        return adapting_recipe(is_first=not self.state.loras)

    @property
    def step_cost(self) -> float:
        return 0.75  # half of the patches go through all layers, and back through half

    def classify(self, pixel_values: Tensor) -> Tensors:
        raise NotImplementedError("its config allows only the Gaussian classifier")
