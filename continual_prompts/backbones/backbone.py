"""The user's model, as the methods see it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import CLIPModel

from .architectures import find_supported_model, frozen_view
from .identity import BaseIdentity, Fingerprint, origin
from .linear import speed_up_linears
from .lora import with_merged_lora, with_trainable_lora
from .text import TextEncoder
from .vision import ImageEncoder


class Backbone(nn.Module):
    """Frozen encoders that share the base model's weights. The base model itself is never changed."""

    plain_image: ImageEncoder
    image: ImageEncoder  # the same, but with the LoRA once there is one
    text: TextEncoder  # only where the method reads text

    def __init__(self, base: nn.Module, *, reads_text: bool) -> None:
        super().__init__()
        architecture, original = find_supported_model(base)
        model = frozen_view(original)
        speed_up_linears(model)
        self.name, self.revision = origin(base if hasattr(base, "name_or_path") else original)
        if reads_text and not isinstance(model, CLIPModel):
            raise ValueError(f"This method reads class names, so it needs a CLIPModel, not a {architecture}.")
        # CLIP's projection only discards information, unless the image is to be compared with text.
        self.image = self.plain_image = image = ImageEncoder(model, model.visual_projection if reads_text else None)
        parts = [image.embeddings, image.stem, *image.layers, image.readout]
        if reads_text:
            self.text = TextEncoder(model)
            parts += [self.text.embeddings, *self.text.encoder.layers, self.text.readout]
        loadable = not hasattr(base, "peft_config")
        self.identity = BaseIdentity(
            architecture=architecture,
            name=self.name if loadable else None,
            revision=self.revision if loadable else None,
            fingerprint=Fingerprint.of(parts),
        )

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @contextmanager
    def recording_patches(self) -> Iterator[list[Tensor]]:
        """Collects, for each pass, the tokens that the last layer attends to. It is not for several threads."""
        passes: list[Tensor] = []
        with ExitStack() as hooks:
            for place in {self.image.last_patches, self.plain_image.last_patches}:
                hooks.enter_context(place.register_forward_hook(lambda module, inputs, tokens: passes.append(tokens)))
            yield passes

    def start_lora(self, rank: int) -> dict[str, nn.Parameter]:
        """Give `image` a new LoRA, and return its matrices."""
        self.image, matrices = with_trainable_lora(self.plain_image, rank)
        return matrices

    def freeze_lora(self, tensors: Mapping[str, Tensor]) -> None:
        """Give `image` the LoRA whose matrices are among `tensors`, or none."""
        found = any(name.startswith("lora/") for name in tensors)
        self.image = with_merged_lora(self.plain_image, tensors) if found else self.plain_image
