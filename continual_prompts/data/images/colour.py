"""From a picture's own ICC profile to sRGB, in which base models have seen the world."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms


def in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    """A new RGB image, from a grey, RGB or CMYK one."""
    transform = _transform(profile, picture.mode) if isinstance(profile, bytes) else None
    return transform.apply(picture) if transform else picture.convert("RGB")


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that changes nothing, as the many spellings of sRGB do."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:  # damaged, or meant for other channels: viewers ignore it too
        return None
    levels = np.random.default_rng(0).bytes(1024 * Image.getmodebands(mode))
    probe = Image.frombytes(mode, (1024, 1), levels)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return transform if np.abs(change).max() > 1 else None
