"""Which family a transformers model belongs to, and where its layers keep their parts."""

import copy
import inspect
from typing import Any

import torch
import transformers
from torch import nn
from transformers import MODEL_MAPPING, PreTrainedModel

from . import families

FAMILIES: dict[str, Any] = {
    "ViTModel": families.ViT,
    "DeiTModel": families.DeiT,
    "Dinov2Model": families.Dinov2,
    "Dinov2WithRegistersModel": families.Dinov2,
    "DINOv3ViTModel": families.Dinov3,
    "CLIPModel": families.Clip,
    "CLIPVisionModel": families.Clip,
    "SiglipModel": families.Siglip,
    "SiglipVisionModel": families.Siglip,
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


def find_encoder(model: nn.Module) -> tuple[str, Any]:
    """The outermost image encoder in `model`, which may be a classifier or a `PeftModel`, and its class name."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    for module in modules:
        for ancestor in type(module).__mro__:
            if ancestor.__name__ in FAMILIES and issubclass(ancestor, PreTrainedModel):
                return ancestor.__name__, module
    for module in modules:
        if isinstance(module, PreTrainedModel) and type(module) in image_encoders_for(module.config):
            return type(module).__name__, module
    raise ValueError(f"{type(model).__name__} is not supported. Pass an image encoder, as AutoModel loads it.")


def image_encoders_for(config: Any) -> list[type]:
    """The classes that `AutoModel` makes of `config`, if they read images."""
    found = MODEL_MAPPING.get(type(config), ())
    classes = found if isinstance(found, tuple | list) else [found]
    return [one for one in classes if _reads_images(one)]


def architecture_named(name: str) -> Any:
    """A saved model names its base's class, and can name nothing else."""
    found = getattr(transformers, name, None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel) and _reads_images(found)):
        raise ValueError(f"{name!r} is no supported architecture in this version of transformers.")
    return found


def frozen_view(model: Any) -> Any:
    """New modules around `model`'s own weights, frozen and in float32, so that the original is never touched."""
    weights = {id(p): nn.Parameter(p.detach().to(torch.float32), requires_grad=False) for p in model.parameters()}
    return copy.deepcopy(model, weights).float().eval()


def native_size(model: Any) -> int:
    """The edge, in pixels, of the images that `model` is made for."""
    config = getattr(model.config, "vision_config", model.config)
    timm_size = getattr(config, "pretrained_cfg", {}).get("input_size")
    size = timm_size or getattr(config, "image_size", None) or 224
    return size if isinstance(size, int) else size[-1]


def role_paths(layer: nn.Module) -> dict[str, str]:
    """The paths, inside one transformer layer, of its first "norm" and of the projections that it has, by role."""
    paths = {path.rpartition(".")[2]: path for path, _ in layer.named_modules()}
    return {role: paths[name] for role, names in _ROLES.items() for name in names if name in paths}


def _reads_images(model_class: Any) -> bool:
    return "pixel_values" in inspect.signature(model_class.forward).parameters
