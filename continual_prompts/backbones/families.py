"""One adapter for each family of image encoders: how it embeds, runs a layer and pools."""

import inspect
from typing import Any

from torch import Tensor, nn

Positions = tuple[Tensor, ...]  # tensors with a row for each patch, which every layer needs


class Family(nn.Module):
    """A vision transformer whose first token is its class token, and whose last tokens are its patches.

    Attributes:
        leading_tokens: Those before the patches, such as the class token and registers.
        read: The tokens that are pooled into the feature.
        has_shortcut: Whether the last layer may compute only the tokens that are read.
    """

    leading_tokens = 1
    read = slice(0, 1)
    has_shortcut = True

    def __init__(self, embeddings: nn.Module, layers: nn.ModuleList, *readout: nn.Module) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.stem: nn.Module = nn.Identity()  # between the embeddings and the first layer
        self.layers = layers
        self.readout = nn.Sequential(*readout)

    def embed(self, pixel_values: Tensor) -> Tensor:
        """[images, tokens, width]."""
        return self.stem(_at_any_size(self.embeddings, pixel_values))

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


class ViT(Family):
    def __init__(self, model: Any) -> None:
        super().__init__(model.embeddings, model.layers, model.layernorm)


class DeiT(ViT):
    leading_tokens = 2  # the second is the distillation token


class Dinov2(Family):
    """With or without registers."""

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
