"""The supported transformers models, and where each keeps its parts."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import CLIPModel, CLIPVisionModel, Dinov2Model, PreTrainedModel, ViTModel

ARCHITECTURES: dict[str, type[PreTrainedModel]] = {
    model.__name__: model for model in (ViTModel, Dinov2Model, CLIPModel, CLIPVisionModel)
}

# The same role has another name in each model, and Dinov2's were renamed after transformers 5.17.
_ROLES = {
    "norm": ("layernorm_before", "norm1", "layer_norm1"),
    "query": ("q_proj", "query"),
    "key": ("k_proj", "key"),
    "value": ("v_proj", "value"),
    "mlp_up": ("fc1", "up_proj"),
    "mlp_down": ("fc2", "down_proj", "weights_out"),
}


class VisionParts(NamedTuple):
    embeddings: nn.Module
    embedding_options: dict[str, Any]
    stem: nn.Module  # between the embeddings and the first layer
    layers: nn.ModuleList
    final_norm: nn.Module


def find_supported_model(model: nn.Module) -> tuple[str, Any]:
    """The outermost supported model in `model`, which may be a classifier or a `PeftModel`, and its class name."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        for name, architecture in ARCHITECTURES.items():
            if isinstance(module, architecture):
                return name, module
    raise ValueError(
        f"{type(model).__name__} is not supported. The supported models are {', '.join(ARCHITECTURES)}, "
        "also inside their ...ForImageClassification wrappers or a PeftModel."
    )


def frozen_view(model: Any) -> Any:
    """New modules around `model`'s own weights, frozen and in float32, so that the original is never touched."""
    weights = {id(p): nn.Parameter(p.detach().to(torch.float32), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, weights).eval()


def vision_parts(model: Any) -> VisionParts:
    any_size = {"interpolate_pos_encoding": True}
    if isinstance(model, ViTModel):
        return VisionParts(model.embeddings, any_size, nn.Identity(), model.layers, model.layernorm)
    if isinstance(model, Dinov2Model):
        return VisionParts(model.embeddings, {}, nn.Identity(), model.encoder.layer, model.layernorm)
    tower = model.vision_model if isinstance(model, CLIPModel) else model
    return VisionParts(tower.embeddings, any_size, tower.pre_layrnorm, tower.encoder.layers, tower.post_layernorm)


def stock_class_token(model: Any, frames: Tensor) -> Tensor:
    """One plain `transformers` forward of the image tower, against which our speed is measured."""
    tower = getattr(model, "vision_model", model)
    return tower(pixel_values=frames, interpolate_pos_encoding=True).last_hidden_state[:, 0]


def role_paths(layer: nn.Module) -> dict[str, str]:
    """The paths, inside one transformer layer, of its first "norm" and of the projections that it has, by role."""
    paths = {path.rpartition(".")[2]: path for path, _ in layer.named_modules()}
    return {role: paths[name] for role, names in _ROLES.items() for name in names if name in paths}
