"""The user's model, as the methods see it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from ..utils.modules import shallow_copy
from .architectures import FAMILIES, find_encoder, frozen_view
from .families import Opaque
from .identity import fingerprint, origin
from .linear import speed_up_linears
from .lora import with_merged_loras, with_trainable_lora
from .records import BaseIdentity
from .text import TEXT_ENCODERS, TextEncoder
from .vision import ImageEncoder


class Backbone(nn.Module):
    """Frozen encoders that share the base model's weights. The base model itself is never changed."""

    plain_image: ImageEncoder
    image: ImageEncoder  # the same, but with the tasks' LoRAs
    text: TextEncoder  # only where the method reads text

    def __init__(self, base: nn.Module, *, reads_text: bool) -> None:
        super().__init__()
        architecture, original = find_encoder(base)
        model = frozen_view(original)
        speed_up_linears(model)
        self.name, self.revision = origin(base if hasattr(base, "name_or_path") else original)
        if reads_text and architecture not in TEXT_ENCODERS:
            raise ValueError(
                f"This method reads class names, so it needs a {' or a '.join(TEXT_ENCODERS)}, not a {architecture}."
            )
        family = FAMILIES.get(architecture, Opaque)(model)
        if reads_text and hasattr(model, "visual_projection"):  # otherwise it would only discard information
            family.readout.append(model.visual_projection)
        self.image = self.plain_image = ImageEncoder(model, family)
        parts = family.parts()
        if reads_text:
            self.text = TEXT_ENCODERS[architecture](model)
            parts += self.text.parts()
        loadable = not hasattr(base, "peft_config")
        self.identity = BaseIdentity(
            architecture=architecture,
            name=self.name if loadable else None,
            revision=self.revision if loadable else None,
            fingerprint=fingerprint(parts),
        )

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def require_layers(self, purpose: str, way_out: str) -> None:
        """Refuse an encoder that only gives features."""
        if not self.image.depth:
            raise ValueError(
                f"{purpose} needs one of {', '.join(FAMILIES)}. A {self.identity.architecture} only gives features. "
                f"{way_out}"
            )

    def adopt_identity(self, saved: BaseIdentity) -> None:
        """Check that these are the weights that a saved model learned on, and keep the better name for them."""
        if not self.identity.fingerprint.matches(saved.fingerprint):
            raise ValueError(
                f"The base model {self.name or self.identity.architecture} has other weights than the one "
                f"that this model learned on: {saved.name or 'an unnamed ' + saved.architecture}. "
                "If it was changed after loading, rebuild it and call ContinualModel.from_pretrained(base, path)."
            )
        # Keep a name that still works. A folder may have moved, and then the new place is the better name.
        if saved.revision or not self.identity.name:
            self.identity = saved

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

    def with_new_lora(self, rank: int, roles: Sequence[str]) -> tuple[Self, dict[str, nn.Parameter]]:
        """A backbone with an `image` of its own that has a further LoRA to train, and that LoRA's matrices, if any."""
        image, matrices = with_trainable_lora(self.image, rank, roles) if rank else (self.image.twin(), {})
        return self._with_image(image), matrices

    def with_frozen_loras(self, loras: Sequence[Mapping[str, Tensor]]) -> Self:
        """A backbone whose `image` has these LoRAs, and no other. Each may stand among other tensors."""
        return self._with_image(with_merged_loras(self.plain_image, loras) if loras else self.plain_image)

    def _with_image(self, image: ImageEncoder) -> Self:
        backbone = shallow_copy(self)
        backbone.image = image
        return backbone
