"""One adapter for each family of image encoders, and which family a transformers model belongs to."""

import copy
import inspect
import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import MODEL_MAPPING, PreTrainedModel

Positions = tuple[Tensor, ...]  # tensors with a row for each patch, which every layer needs


class Family(nn.Module):
    """A vision transformer whose first token is its class token, and whose last tokens are its patches.

    Attributes:
        leading_tokens: Those before the patches, such as the class token and registers.
        read: The tokens that are pooled into the feature.
        has_shortcut: Whether the last layer may compute only the tokens that are read.
        shrinking: How `F.interpolate` best makes its position embeddings fewer.
    """

    shrinking: ClassVar[dict[str, Any]] = {"mode": "bicubic"}
    leading_tokens = 1
    read = slice(0, 1)
    has_shortcut = True

    def __init__(self, embeddings: nn.Module, layers: nn.ModuleList, *readout: nn.Module) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.smaller_embeddings = nn.ModuleDict()  # by the pixels along an image's edge
        self.stem: nn.Module = nn.Identity()  # between the embeddings and the first layer
        self.layers = layers
        self.readout = nn.Sequential(*readout)

    def embed(self, pixel_values: Tensor) -> Tensor:
        """[images, tokens, width]."""
        size = str(pixel_values.shape[-1])
        embeddings = getattr(self.smaller_embeddings, size, self.embeddings)
        return self.stem(_at_any_size(embeddings, pixel_values))

    def embeddings_for(self, edge: int) -> nn.Module:
        """A twin of the embeddings with `edge` × `edge` positions, so that no forward has to resize them."""
        embeddings: Any = frozen_view(self.embeddings)
        if hasattr(embeddings, "position_embeddings"):
            embeddings.position_embeddings = self._resized(embeddings.position_embeddings, edge)
        elif hasattr(embeddings, "position_embedding"):  # CLIP and SigLIP look theirs up
            table = embeddings.position_embedding.weight = self._resized(embeddings.position_embedding.weight, edge)
            embeddings.position_ids = torch.arange(len(table), device=table.device).unsqueeze(0)
        return embeddings

    def positions(self, pixel_values: Tensor) -> Positions:
        return ()

    def run_layer(self, layer: nn.Module, hidden: Tensor, positions: Positions) -> Tensor:
        return layer(hidden)

    def pool(self, tokens: Tensor) -> Tensor:
        """From the tokens that are read to [images, feature size]."""
        return self.readout(tokens).float().mean(dim=1)

    def parts(self) -> list[nn.Module]:
        """All the weights in use. Saved fingerprints depend on their order."""
        return [self.embeddings, self.stem, *self.layers, self.readout]

    def _resized(self, table: Tensor, edge: int) -> nn.Parameter:
        """`table` is [..., tokens, width], and its last rows are a square grid."""
        native_edge = math.isqrt(table.shape[-2])
        if native_edge != edge:
            leading, grid = table.tensor_split([-(native_edge**2)], dim=-2)
            grid = grid.mT.reshape(1, -1, native_edge, native_edge).cpu()
            grid = F.interpolate(grid, (edge, edge), **self.shrinking if edge < native_edge else Family.shrinking)
            table = torch.cat([leading, grid.flatten(2).mT.reshape(*table.shape[:-2], edge**2, -1).to(table)], dim=-2)
        return nn.Parameter(table, requires_grad=False)


class ViT(Family):
    def __init__(self, model: Any) -> None:
        super().__init__(model.embeddings, model.layers, model.layernorm)


class DeiT(ViT):
    leading_tokens = 2  # the second is the distillation token


class Dinov2(Family):
    """With or without registers."""

    shrinking: ClassVar = {"mode": "bicubic", "antialias": True}  # its grid is so fine that sampling it picks up noise

    def __init__(self, model: Any) -> None:
        super().__init__(model.embeddings, model.encoder.layer, model.layernorm)
        self.leading_tokens = 1 + getattr(model.config, "num_register_tokens", 0)


class Dinov3(Family):
    has_shortcut = False  # it rotates the keys inside its attention, where lent ones would miss their turn

    def __init__(self, model: Any) -> None:
        super().__init__(model.embeddings, model.model.layer, model.norm)
        self.rotation = next(module for name, module in model.named_children() if name.startswith("ro"))  # renamed
        self.leading_tokens = 1 + model.config.num_register_tokens

    def positions(self, pixel_values: Tensor) -> Positions:
        return self.rotation(pixel_values)

    def run_layer(self, layer: nn.Module, hidden: Tensor, positions: Positions) -> Tensor:
        return layer(hidden, position_embeddings=positions)


class Clip(Family):
    def __init__(self, model: Any) -> None:
        tower = getattr(model, "vision_model", model)
        super().__init__(tower.embeddings, tower.encoder.layers, tower.post_layernorm)
        self.stem = tower.pre_layrnorm

    def run_layer(self, layer: nn.Module, hidden: Tensor, positions: Positions) -> Tensor:
        return layer(hidden, attention_mask=None)


class Siglip(Family):
    """It has no class token: a head attends to all tokens."""

    shrinking: ClassVar = {"mode": "nearest-exact"}  # it knows each position by heart, and no blend of two
    leading_tokens = 0
    read = slice(0, None)
    has_shortcut = False

    def __init__(self, model: Any) -> None:
        tower = getattr(model, "vision_model", model)
        heads = [tower.head, nn.Unflatten(1, (1, -1))] if tower.use_head else []  # which leaves one token
        super().__init__(tower.embeddings, tower.encoder.layers, tower.post_layernorm, *heads)

    def run_layer(self, layer: nn.Module, hidden: Tensor, positions: Positions) -> Tensor:
        return layer(hidden, attention_mask=None)


class Opaque(Family):
    """Any other image encoder. It runs whole, as if it were an embedding of one token, so no layer takes a prompt."""

    has_shortcut = False

    def __init__(self, model: Any) -> None:
        super().__init__(getattr(model, "vision_model", model), nn.ModuleList())

    def embed(self, pixel_values: Tensor) -> Tensor:
        output = _at_any_size(self.embeddings, pixel_values)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1).unsqueeze(1)
        hidden = output.last_hidden_state
        tokens = hidden if hidden.ndim == 3 else hidden.flatten(2).mT  # a convolution has its channels first
        return tokens.mean(dim=1, keepdim=True)


def _at_any_size(module: nn.Module, pixel_values: Tensor) -> Any:
    if "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
        return module(pixel_values, interpolate_pos_encoding=True)
    return module(pixel_values)


def stock_forward(model: Any, frames: Tensor) -> Tensor:
    """One plain `transformers` forward of the image tower, against which our speed is measured."""
    return _at_any_size(getattr(model, "vision_model", model), frames).last_hidden_state[:, 0]


FAMILIES: dict[str, Any] = {
    "ViTModel": ViT,
    "DeiTModel": DeiT,
    "Dinov2Model": Dinov2,
    "Dinov2WithRegistersModel": Dinov2,
    "DINOv3ViTModel": Dinov3,
    "CLIPModel": Clip,
    "CLIPVisionModel": Clip,
    "SiglipModel": Siglip,
    "SiglipVisionModel": Siglip,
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
