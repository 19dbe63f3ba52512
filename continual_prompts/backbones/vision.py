"""A frozen image encoder that takes prompts."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..utils.devices import send
from .families import Family, Positions, native_size, role_paths
from .patches import POOLINGS
from .prompts import Prefix, Prompts, PromptTokens, accept_prefixes, prefixed, repeated

COMPILED_VARIANTS = 64  # of a layer: by its place, prefix, gate, LoRA and batch size. torch's own limit is 8.


class ImageEncoder(nn.Module):
    """Runs a family's layers one by one, each with a prompt of its own.

    Attributes:
        depth: The number of layers. It is 0 for an encoder that only gives features.
    """

    shrinking: Tensor  # [glance size, image size]: each pixel's share in those of a glance

    def __init__(self, model: Any, family: Family) -> None:
        super().__init__()
        self.family = family
        self.last_patches = nn.Identity()  # a place for hooks: the patches as the last layer's attention reads them
        config = getattr(model.config, "vision_config", model.config)
        self.depth = len(self.layers)
        self.gradient_checkpointing = any(getattr(part, "gradient_checkpointing", False) for part in model.modules())
        self.compiles_layers = False
        if not self.depth:
            self.feature_size = self._feature_size_at(native_size(model))
            return
        self.width: int = config.hidden_size
        self.heads: int = config.num_attention_heads
        self.patch_size: int = config.patch_size
        self._paths = role_paths(self.layers[0])
        for layer in self.layers:
            accept_prefixes(layer.get_submodule(self._paths["key"].rpartition(".")[0]))
        self.feature_size = self._probe()

    @property
    def layers(self) -> nn.ModuleList:
        return self.family.layers

    @property
    def patch_tap(self) -> nn.Module:
        """The module whose output ends with the patches as the last layer's attention reads them."""
        return self.last_patches if self.family.has_shortcut else self._part(self.layers[-1], "norm")

    def forward(
        self,
        pixel_values: Tensor,
        prompts: Prompts | None = None,
        patch_dropout: float = 0.0,
        *,
        read: slice | None = None,
        final_norm: bool = True,
        patch_features: bool = False,
    ) -> Tensor:
        """Features [batch, feature size], pooled from the tokens in `read`, or else as the stock model pools them.

        `patch_dropout` is for training steps. Clips are [batch, frames, 3, size, size], and get their frames' mean.
        With `patch_features`, the result has the `feature_parts` side by side, each of length 1.
        """
        prompts = prompts or {}
        if pixel_values.ndim == 5:
            prompts = {layer: repeated(prompt, pixel_values.shape[1]) for layer, prompt in prompts.items()}
            frames = pixel_values.flatten(0, 1)
            features = self.forward(
                frames, prompts, patch_dropout, read=read, final_norm=final_norm, patch_features=patch_features
            )
            return features.unflatten(0, pixel_values.shape[:2]).mean(dim=1)
        if prompts and not self.depth:
            raise ValueError("This base model only gives features, and takes no prompts.")
        family = self.family
        read = read or family.read
        hidden = family.embed(pixel_values)
        positions = family.positions(pixel_values)
        if patch_dropout and self.depth:
            hidden, positions = _drop_patches(hidden, positions, family.leading_tokens, patch_dropout)
        run_layer = self._layer_runner()
        pooled = {}
        for index, layer in enumerate(self.layers):
            for pooling in POOLINGS:
                if patch_features and pooling.layer(self.depth) == index:
                    edge = pixel_values.shape[-1] // self.patch_size
                    pooled[pooling] = pooling(hidden[:, -(edge**2) :].unflatten(1, (edge, edge)))
            prompt = prompts.get(index)
            if isinstance(prompt, PromptTokens):
                place = self.prompt_slice(prompt).start
                rows = prompt.rows.expand(len(hidden), -1, -1)
                hidden = torch.cat([hidden[:, :place], rows, hidden[:, place:]], dim=1)
            prefix = prompt(hidden) if callable(prompt) else prompt
            needed = read.stop if family.has_shortcut and index == self.depth - 1 else None
            hidden = run_layer(layer, hidden, positions, needed, *([prefix] if isinstance(prefix, Prefix) else []))
        features = family.pool(hidden[:, read]) if final_norm else hidden[:, read].float().mean(dim=1)
        return torch.cat([F.normalize(features), *(pooled[one] for one in POOLINGS)], dim=1) if pooled else features

    def feature_parts(self, image_size: int) -> tuple[int, ...]:
        """The sizes of the base's own feature, and of each that `patch_features` adds to it."""
        return self.feature_size, *(pooling.size(image_size // self.patch_size, self.width) for pooling in POOLINGS)

    def prompt_slice(self, prompt: PromptTokens) -> slice:
        """Where its rows stand among the tokens: after the class token, if there is one."""
        start = min(1, self.family.leading_tokens)
        return slice(start, start + prompt.rows.shape[1])

    def summary(self, hidden: Tensor) -> Tensor:
        """The class token [batch, width] of the tokens that enter a layer, or their mean if there is none."""
        return hidden[:, self.family.read].mean(dim=1)

    def check_size(self, size: int) -> None:
        """Raise a `ValueError` unless it can encode images with an edge of `size` pixels."""
        if not self.depth:
            self._feature_size_at(size)
        elif size < self.patch_size:
            raise ValueError(f"image_size must be at least {self.patch_size}, the size of one patch.")

    def fit_to(self, size: int, glance_size: int) -> None:
        """For good, to images with an edge of `size` pixels, and to glances at them unless `glance_size` is 0."""
        family = self.family
        if glance_size and not family.smaller_embeddings:
            family.smaller_embeddings[str(glance_size)] = family.embeddings_for(glance_size // self.patch_size)
            shares = F.interpolate(torch.eye(size)[None, None], (glance_size, size), mode="bicubic", antialias=True)
            self.shrinking = nn.Buffer(shares[0, 0].to(next(self.parameters()).device), persistent=False)
        if self.depth:
            family.embeddings = family.embeddings_for(size // self.patch_size)

    def shrunk(self, pixel_values: Tensor) -> Tensor:
        """To the size of a glance. Products run in every ONNX runtime, unlike an antialiased resize."""
        return self.shrinking @ pixel_values @ self.shrinking.T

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

    def _run_layer(
        self, layer: nn.Module, hidden: Tensor, positions: Positions, needed: int | None, *prefixes: Prefix
    ) -> Tensor:
        if needed:  # only the first so many tokens are read from the last layer, so the rest just lend keys and values
            rest = self.last_patches(self._part(layer, "norm")(hidden[:, needed:]))
            lent = Prefix(self._part(layer, "key")(rest), self._part(layer, "value")(rest))
            hidden = hidden[:, :needed]
            prefixes = (lent, *prefixes)
        with prefixed(*prefixes):
            return self.family.run_layer(layer, hidden, positions)

    @torch.no_grad()
    def _probe(self) -> int:
        """Return the feature size, and prove that prefixes arrive: their route is private to transformers."""
        one_patch = self._test_image(self.patch_size)
        hidden = one_patch.new_zeros(1, 2, self.width)
        poison = torch.full_like(hidden, torch.nan)
        output = self._run_layer(self.layers[0], hidden, self.family.positions(one_patch), None, Prefix(poison, poison))
        if not output.isnan().any():
            raise RuntimeError("This version of transformers ignores our attention function, so prompts cannot work.")
        return int(self.family.pool(hidden).shape[-1])

    @torch.no_grad()
    def _feature_size_at(self, size: int) -> int:
        """Try an encoder whose insides we do not know."""
        name = type(self.family.embeddings).__name__
        try:
            first, second = self(self._test_image(size).expand(2, -1, -1, -1))
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"{name} is not supported with images of {size} px: {error}") from error
        if not torch.allclose(first, second, rtol=0, atol=1e-2 * float(first.abs().max())):
            raise ValueError(f"{name} is not supported, since its features are random. Turn off its masking.")
        return len(first)

    def _test_image(self, size: int) -> Tensor:
        """[1, 3, size, size], with a gradient across it, so that its patches differ."""
        return torch.linspace(-1, 1, size**2, device=next(self.parameters()).device).view(size, size).repeat(1, 3, 1, 1)


def _drop_patches(hidden: Tensor, positions: Positions, leading: int, share: float) -> tuple[Tensor, Positions]:
    """Keep the `leading` tokens and a random part of the patches, the same for the whole batch."""
    patches = hidden.shape[1] - leading
    kept = send(torch.randperm(patches)[: max(1, round(patches * (1 - share)))], hidden.device)
    tokens = torch.cat([hidden[:, :leading], hidden[:, leading + kept]], dim=1)
    return tokens, tuple(rows[kept] for rows in positions)
