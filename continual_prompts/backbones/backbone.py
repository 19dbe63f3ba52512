"""The user's model, as the methods see it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from ..utils.lazy import Lazy
from ..utils.modules import shallow_copy
from .families import FAMILIES, Opaque, find_encoder, frozen_view
from .loading import find_commit, fingerprint, load_again, name_of
from .lora import Placement, with_loras, with_trainable_lora
from .records import BaseIdentity, Token
from .text import TEXT_ENCODERS, TextEncoder
from .vision import ImageEncoder


class Backbone(nn.Module):
    """Frozen encoders that share the base model's weights. The base model itself is never changed.

    A method receives one, and calls its encoders.

    Args:
        base: An image encoder of transformers, or a classifier or a `PeftModel` that holds one.
        reads_text: Whether to keep the text tower too, which needs a `CLIPModel` or a `SiglipModel`.

    Attributes:
        image: Turns pixel values, and optionally a prompt for each layer, into features. It has the tasks' LoRAs.
        plain_image: The same without any LoRA.
        text: Encodes class names. It exists only with `reads_text`.
        name: The base's Hub name or folder. None if it was built in memory.

    Raises:
        ValueError: If `base` holds no image encoder, or lacks the text tower that is asked for.

    Example:
        ```python
        backbone = Backbone(AutoModel.from_pretrained("facebook/dinov2-small"), reads_text=False)
        backbone.image(torch.zeros(2, 3, 224, 224)).shape  # [2, 384]
        ```
    """

    plain_image: ImageEncoder
    image: ImageEncoder
    text: TextEncoder

    def __init__(self, base: nn.Module, *, reads_text: bool) -> None:
        super().__init__()
        architecture, original = find_encoder(base)
        model = frozen_view(original)
        speed_up_linears(model)
        self.name = name_of(base if hasattr(base, "name_or_path") else original)
        if reads_text and architecture not in TEXT_ENCODERS:
            raise ValueError(
                f"This method reads class names, so it needs a {' or a '.join(TEXT_ENCODERS)}, not a {architecture}."
            )
        family = FAMILIES.get(architecture, Opaque)(model)
        if reads_text and hasattr(model, "visual_projection"):  # otherwise it would only discard information
            family.readout.append(model.visual_projection)
        self.image = self.plain_image = ImageEncoder(model, family)
        self._loras: Sequence[Mapping[str, Tensor]] | None = ()  # those in `image`; None if it may have others
        parts = family.parts()
        if reads_text:
            self.text = TEXT_ENCODERS[architecture](model)
            parts += self.text.parts()
        self._identity = BaseIdentity(
            architecture=architecture,
            name=None if hasattr(base, "peft_config") else self.name,
            revision=getattr(original.config, "_commit_hash", None),
            fingerprint=fingerprint(parts),
        )
        # transformers marks what it has read from a checkpoint. A copy loses the marks, so this is only a suspicion.
        used = {id(weight) for part in parts for weight in part.parameters()}
        self._unmarked_weights = [
            name
            for (name, theirs), ours in zip(original.named_parameters(), model.parameters(), strict=True)
            if id(ours) in used and not getattr(theirs, "_is_hf_initialized", False)
        ]
        self._has_our_weights = partial(_has_weights_of, self._identity, reads_text)
        # Finding the commit may ask the Hub, which loading a saved model never needs.
        self._revision = Lazy(partial(find_commit, self.name, self._identity, self._has_our_weights))

    @property
    def revision(self) -> str | None:
        """The base's commit on the Hub, if it has one."""
        return self._revision.get()

    @property
    def identity(self) -> BaseIdentity:
        """What a saved model records of the base."""
        return replace(self._identity, revision=self.revision if self._identity.name else None)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def require_layers(self, purpose: str, way_out: str) -> None:
        """Refuse an encoder that only gives features."""
        if not self.image.depth:
            raise ValueError(
                f"{purpose} needs one of {', '.join(FAMILIES)}. A {self._identity.architecture} only gives features. "
                f"{way_out}"
            )

    def pin_origin(self, token: Token) -> None:
        """For a new model: find the base's commit, and refuse weights that its name would not bring back."""
        self._revision = Lazy.of(find_commit(self.name, self._identity, self._has_our_weights, token))
        if not (self._identity.name and self._unmarked_weights):
            return
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.seed()  # or the user's seed might repeat newly initialised weights
            again = load_again(self.identity, token)
        if not self._has_our_weights(again):
            raise ValueError(
                f"{self.name} lacks weights of this encoder, such as {self._unmarked_weights[0]}, so a saved model "
                "could never load. Save the encoder and its processor to a folder, and load the base from there."
            )

    def adopt_identity(self, saved: BaseIdentity) -> None:
        """Check that these are the weights that a saved model learned on, and keep the better name for them."""
        if not self._identity.fingerprint.matches(saved.fingerprint):
            raise ValueError(
                f"The base model {self.name or self._identity.architecture} has other weights than the one "
                f"that this model learned on: {saved.name or 'an unnamed ' + saved.architecture}. "
                "A model's base is fixed. To move to another, use move_to or the command move."
            )
        # Keep a name that still works. A folder may have moved, and then the new place is the better name.
        if saved.revision or not self._identity.name:
            self._identity = saved
            self._revision = Lazy.of(saved.revision)

    @contextmanager
    def recording_patches(self) -> Iterator[list[Tensor]]:
        """Collects, for each pass, the tokens that the last layer attends to. It is not for several threads."""
        passes: list[Tensor] = []
        with ExitStack() as hooks:
            for place in {self.image.patch_tap, self.plain_image.patch_tap}:
                hooks.enter_context(place.register_forward_hook(lambda module, inputs, tokens: passes.append(tokens)))
            yield passes

    @contextmanager
    def recording_features(self) -> Iterator[list[Tensor]]:
        """Collects what each pass through `image` returns. It is not for several threads."""
        passes: list[Tensor] = []
        with self.image.register_forward_hook(lambda module, inputs, features: passes.append(features)):
            yield passes

    def with_new_lora(self, rank: int, placement: Placement) -> tuple[Self, dict[str, nn.Parameter]]:
        """A backbone with an `image` of its own that has a further LoRA to train, and that LoRA's matrices, if any."""
        image, matrices = with_trainable_lora(self.image, rank, placement) if rank else (self.image.twin(), {})
        return self._with_image(image, None), matrices

    def with_frozen_loras(self, loras: Sequence[Mapping[str, Tensor]], *, compact: bool = False) -> Self:
        """A backbone whose `image` has these LoRAs, and no other. Each may stand among other tensors."""
        image, missing = self.plain_image, loras
        if self._loras and list(map(id, self._loras)) == list(map(id, loras[: len(self._loras)])):
            image, missing = self.image, loras[len(self._loras) :]
        return self._with_image(with_loras(image, missing, compact=compact) if missing else image, loras)

    def _with_image(self, image: ImageEncoder, loras: Sequence[Mapping[str, Tensor]] | None) -> Self:
        backbone = shallow_copy(self)
        backbone.image = image
        backbone._loras = loras
        return backbone


def _has_weights_of(identity: BaseIdentity, reads_text: bool, candidate: nn.Module) -> bool:
    return Backbone(candidate, reads_text=reads_text)._identity.fingerprint.matches(identity.fingerprint)


class _OneDNNLinear(nn.Linear):
    """torch sends float32 products to MKL. On AMD's with AVX-512, oneDNN, which it also ships, is 1.5 times as fast."""

    def forward(self, inputs: Tensor) -> Tensor:
        plain = inputs.is_cpu and inputs.dtype == self.weight.dtype == torch.float32 and not inputs.requires_grad
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if plain and not traced and torch.backends.mkldnn.enabled and not torch.is_autocast_enabled("cpu"):
            return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return super().forward(inputs)


def speed_up_linears(frozen: nn.Module) -> None:
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    if has_onednn and "Intel" not in name:  # there MKL is the quicker; an older torch does not tell the name
        for module in frozen.modules():
            if type(module) is nn.Linear:
                module.__class__ = _OneDNNLinear
