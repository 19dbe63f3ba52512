"""Images and clips alike, as frames."""

import os
import random
from pathlib import Path

from PIL import Image

from . import clips, images
from .images import EncodedImage, ImageSource

SUFFIXES = (*images.SUFFIXES, *clips.SUFFIXES)


class Frames(tuple[Image.Image, ...]):
    """An image alone, or a frame from each segment of a clip."""


def load_frames(source: ImageSource | Frames, rng: random.Random | None = None) -> Frames:
    """`rng` is for training, which draws a clip's frames at random."""
    if isinstance(source, Frames):
        return source
    if isinstance(source, EncodedImage) and source.is_clip:
        return Frames(clips.load_clip(source, rng))
    if isinstance(source, str | os.PathLike) and clips.names_a_clip(os.fspath(source)):
        return Frames(clips.load_clip(Path(source), rng))
    return Frames([images.load_image(source)])
