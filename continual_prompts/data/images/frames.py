"""Images and clips alike, as frames."""

import os
import random
from typing import Self

import numpy as np
from PIL import Image

from . import clips
from . import pictures as images
from .decoding import USUAL, Decoding
from .depth import Faint
from .inputs import EncodedImage, ImageSource, plain_source

SUFFIXES = (*images.SUFFIXES, *clips.SUFFIXES)


class Frames(tuple[Image.Image, ...]):
    """An image alone, or a frame from each segment of a clip."""

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        return cls(map(Image.fromarray, array))

    def to_array(self) -> np.ndarray:
        """Uint8 [frames, height, width, 3]."""
        return np.stack([np.asarray(frame) for frame in self])

    def take_faint(self) -> Faint | None:
        """What to warn of, if this came out blank or nearly black. Only the first to ask is told."""
        return self[0].info.pop(images.FAINT, None)


def load_frames(source: ImageSource | Frames, rng: random.Random | None = None, decoding: Decoding = USUAL) -> Frames:
    """`rng` is for training, which draws a clip's frames at random."""
    if isinstance(source, Frames):
        return source
    source = plain_source(source)
    if isinstance(source, EncodedImage | str | os.PathLike) and clips.is_clip(source):
        return Frames(images.reduced(frame, decoding) for frame in clips.load_clip(source, rng))
    return Frames([images.load_image(source, decoding)])
