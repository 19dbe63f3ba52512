"""The user's model, as the methods see it."""

import torch
from torch import nn
from transformers import CLIPModel

from .architectures import find_supported_model, frozen_view
from .identity import BaseIdentity, Fingerprint, origin
from .lora import Lora
from .text import TextEncoder
from .vision import ImageEncoder


class Backbone(nn.Module):
    """Frozen encoders that share the base model's weights. The base model itself is never changed."""

    text: TextEncoder  # only where the method reads text

    def __init__(self, base: nn.Module, *, reads_text: bool, lora_rank: int) -> None:
        super().__init__()
        architecture, original = find_supported_model(base)
        model = frozen_view(original)
        self.name, self.revision = origin(base if hasattr(base, "name_or_path") else original)
        if reads_text and not isinstance(model, CLIPModel):
            raise ValueError(f"This method reads class names, so it needs a CLIPModel, not a {architecture}.")
        # CLIP's projection only discards information, unless the image is to be compared with text.
        self.image = image = ImageEncoder(model, model.visual_projection if reads_text else None)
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
        self.lora = Lora(image.layers, lora_rank) if lora_rank else None

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
