"""A frozen image encoder that takes prompts."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..utils.devices import send
from .architectures import role_paths, vision_parts
from .attention import accept_prefixes, prefixed
from .prompts import Prefix, Prompts, PromptTokens, repeated

CLASS_TOKEN = slice(0, 1)
COMPILED_VARIANTS = 64  # of a layer: by its place, prefix, gate, LoRA and batch size. torch's own limit is 8.


class ImageEncoder(nn.Module):
    """Runs the layers of a ViT, Dinov2 or CLIP vision model one by one, each with a prompt of its own."""

    def __init__(self, model: Any, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.embeddings, self._embedding_options, self.stem, self.layers, final_norm = vision_parts(model)
        self.readout = nn.Sequential(final_norm, projection or nn.Identity())
        self.last_patches = nn.Identity()  # a place for hooks: the patches as the last layer's attention reads them
        config = getattr(model.config, "vision_config", model.config)
        self.width: int = config.hidden_size
        self.depth: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.patch_size: int = config.patch_size
        self.gradient_checkpointing = any(getattr(part, "gradient_checkpointing", False) for part in model.modules())
        self.compiles_layers = False
        self._layer_arguments = (None,) if model.config.model_type.startswith("clip") else ()  # CLIP wants a mask
        self._paths = role_paths(self.layers[0])
        for layer in self.layers:
            accept_prefixes(layer.get_submodule(self._paths["key"].rpartition(".")[0]))
        self.feature_size = self._probe()

    def forward(
        self,
        pixel_values: Tensor,
        prompts: Prompts | None = None,
        patch_dropout: float = 0.0,
        *,
        read: slice = CLASS_TOKEN,
        final_norm: bool = True,
    ) -> Tensor:
        """Features [batch, feature size]: the mean of the tokens in `read`. `patch_dropout` is for training steps.

        Clips are [batch, frames, 3, size, size], and their feature is the mean of their frames'.
        """
        prompts = prompts or {}
        if pixel_values.ndim == 5:
            prompts = {layer: repeated(prompt, pixel_values.shape[1]) for layer, prompt in prompts.items()}
            features = self.forward(
                pixel_values.flatten(0, 1), prompts, patch_dropout, read=read, final_norm=final_norm
            )
            return features.unflatten(0, pixel_values.shape[:2]).mean(dim=1)
        hidden = self.stem(self.embeddings(pixel_values, **self._embedding_options))
        if patch_dropout:
            hidden = _drop_patches(hidden, patch_dropout)
        run_layer = self._layer_runner()
        for index, layer in enumerate(self.layers):
            prompt = prompts.get(index)
            if isinstance(prompt, PromptTokens):
                hidden = torch.cat([hidden[:, :1], prompt.rows.expand(len(hidden), -1, -1), hidden[:, 1:]], dim=1)
            prefix = prompt(hidden) if callable(prompt) else prompt
            needed = read.stop if index == self.depth - 1 else None
            hidden = run_layer(layer, hidden, needed, *([prefix] if isinstance(prefix, Prefix) else []))
        return (self.readout(hidden[:, read]) if final_norm else hidden[:, read]).float().mean(dim=1)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)  # frozen, so its dropout stays off

    @contextmanager
    def training_steps(self, *, gradient_checkpointing: bool, compiled: bool) -> Iterator[None]:
        """How passes with gradients run inside this block. Predictions are not affected."""
        was_checkpointing = self.gradient_checkpointing
        self.gradient_checkpointing |= gradient_checkpointing
        self.compiles_layers = compiled
        try:
            yield
        finally:
            self.gradient_checkpointing = was_checkpointing
            self.compiles_layers = False

    def attention_queries(self, index: int, hidden: Tensor) -> Tensor:
        """What a layer makes of the tokens that enter it: [batch, tokens, width], with the heads side by side."""
        layer = self.layers[index]
        return self._part(layer, "query")(self._part(layer, "norm")(hidden))

    def twin(self) -> Self:
        """New modules around the same weights."""
        return copy.deepcopy(self, {id(parameter): parameter for parameter in self.parameters()})

    def norms(self) -> Tensor:
        """A copy of the gain and the bias of every LayerNorm: [norms, 2, width]."""
        return torch.stack([torch.stack([norm.weight, norm.bias]) for norm in self._norms()])

    def with_norms(self, norms: Tensor) -> Self:
        """A twin that uses `norms`, and passes gradients on to them."""
        twin = self.twin()
        for norm, (weight, bias) in zip(twin._norms(), norms, strict=True):
            del norm.weight, norm.bias  # or only a Parameter could take their place
            norm.weight = weight
            norm.bias = bias
        return twin

    def _norms(self) -> list[Any]:
        return [module for module in self.modules() if isinstance(module, nn.LayerNorm)]

    def _part(self, layer: nn.Module, role: str) -> nn.Module:
        return layer.get_submodule(self._paths[role])

    def _layer_runner(self) -> Callable[..., Tensor]:
        run: Callable[..., Tensor] = self._run_layer
        if not torch.is_grad_enabled():
            return run
        if self.compiles_layers:
            # All layers and tasks share one compiled function. A graph of the whole step is rebuilt for each task.
            run = torch._dynamo.config.patch(recompile_limit=COMPILED_VARIANTS)(torch.compile(run))
        if self.gradient_checkpointing:
            return lambda *arguments: checkpoint(run, *arguments, use_reentrant=False)
        return run

    def _run_layer(self, layer: nn.Module, hidden: Tensor, needed: int | None, *prefixes: Prefix) -> Tensor:
        if needed:  # only the first so many tokens are read from the last layer, so the rest just lend keys and values
            rest = self.last_patches(self._part(layer, "norm")(hidden[:, needed:]))
            lent = Prefix(self._part(layer, "key")(rest), self._part(layer, "value")(rest))
            hidden = hidden[:, :needed]
            prefixes = (lent, *prefixes)
        with prefixed(*prefixes):
            return layer(hidden, *self._layer_arguments)

    @torch.no_grad()
    def _probe(self) -> int:
        """Return the feature size, and prove that prefixes arrive: their route is private to transformers."""
        hidden = torch.zeros(1, 2, self.width, device=next(self.parameters()).device)
        poison = torch.full_like(hidden, torch.nan)
        if not self._run_layer(self.layers[0], hidden, None, Prefix(poison, poison)).isnan().any():
            raise RuntimeError("This version of transformers ignores our attention function, so prompts cannot work.")
        return int(self.readout(hidden[:, 0]).shape[-1])


def _drop_patches(hidden: Tensor, share: float) -> Tensor:
    """Keep the class token and a random part of the patches, the same for the whole batch."""
    patches = hidden.shape[1] - 1
    kept = 1 + torch.randperm(patches)[: max(1, round(patches * (1 - share)))]
    return hidden[:, send(torch.cat([kept.new_zeros(1), kept]), hidden.device)]
