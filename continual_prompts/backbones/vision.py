"""A frozen image encoder that takes prompts."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..devices import send
from .architectures import role_path, vision_parts
from .attention import Prefix, accept_prefixes, prefixed


class ImageEncoder(nn.Module):
    """Runs the layers of a ViT, Dinov2 or CLIP vision model one by one, each with a prefix of its own."""

    def __init__(self, model: Any, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.embeddings, self._embedding_options, self.stem, self.layers, final_norm = vision_parts(model)
        self.readout = nn.Sequential(final_norm, projection or nn.Identity())
        config = getattr(model.config, "vision_config", model.config)
        self.width: int = config.hidden_size
        self.depth: int = config.num_hidden_layers
        self.patch_size: int = config.patch_size
        self.gradient_checkpointing = any(getattr(part, "gradient_checkpointing", False) for part in model.modules())
        self._layer_arguments = (None,) if model.config.model_type.startswith("clip") else ()  # CLIP wants a mask
        self._paths = {role: role_path(self.layers[0], role) for role in ("norm", "key", "value")}
        for layer in self.layers:
            accept_prefixes(layer.get_submodule(self._paths["key"].rpartition(".")[0]))
        self.feature_size = self._probe()

    def forward(
        self, pixel_values: Tensor, prefixes: Mapping[int, Prefix] | None = None, patch_dropout: float = 0.0
    ) -> Tensor:
        """Features [batch, feature size], under `prefixes` by layer. `patch_dropout` is for training steps.

        Clips are [batch, frames, 3, size, size], and their feature is the mean of their frames'.
        """
        if pixel_values.ndim == 5:
            repeated = {layer: prefix.repeated(pixel_values.shape[1]) for layer, prefix in (prefixes or {}).items()}
            features = self.forward(pixel_values.flatten(0, 1), repeated, patch_dropout)
            return features.unflatten(0, pixel_values.shape[:2]).mean(dim=1)
        hidden = self.stem(self.embeddings(pixel_values, **self._embedding_options))
        if patch_dropout:
            hidden = _drop_patches(hidden, patch_dropout)
        for index in range(self.depth):
            prefix = [prefixes[index]] if prefixes and index in prefixes else []
            if self.gradient_checkpointing and torch.is_grad_enabled():
                hidden = checkpoint(self._run_layer, index, hidden, *prefix, use_reentrant=False)
            else:
                hidden = self._run_layer(index, hidden, *prefix)
        return self.readout(hidden[:, 0]).float()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # frozen, so its dropout stays off

    def _run_layer(self, index: int, hidden: Tensor, *prefixes: Prefix) -> Tensor:
        layer = self.layers[index]
        if index == self.depth - 1:
            # Only the class token is read from the last layer, so the patches just lend it keys and values.
            norm, key, value = (layer.get_submodule(path) for path in self._paths.values())
            patches = norm(hidden[:, 1:])
            hidden, prefixes = hidden[:, :1], (Prefix(key(patches), value(patches)), *prefixes)
        with prefixed(*prefixes):
            return layer(hidden, *self._layer_arguments)

    @torch.no_grad()
    def _probe(self) -> int:
        """Return the feature size, and prove that prefixes arrive: their route is private to transformers."""
        hidden = torch.zeros(1, 2, self.width, device=next(self.parameters()).device)
        poison = torch.full_like(hidden, torch.nan)
        if not self._run_layer(0, hidden, Prefix(poison, poison)).isnan().any():
            raise RuntimeError("This version of transformers ignores our attention function, so prompts cannot work.")
        return int(self.readout(hidden[:, 0]).shape[-1])


def _drop_patches(hidden: Tensor, share: float) -> Tensor:
    """Keep the class token and a random part of the patches, the same for the whole batch."""
    patches = hidden.shape[1] - 1
    kept = 1 + torch.randperm(patches)[: max(1, round(patches * (1 - share)))]
    return hidden[:, send(torch.cat([kept.new_zeros(1), kept]), hidden.device)]
