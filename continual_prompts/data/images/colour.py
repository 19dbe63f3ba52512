"""A picture's colours as base models have seen the world: in sRGB, and with nothing transparent."""

import io
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageStat

_LIGHT_INK = 200  # of 255; what is lighter on average would fade into a white ground
_PREMULTIPLIED = 1  # among a TIFF's kinds of extra samples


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


def has_measured_band(image: Image.Image) -> bool:
    """Whether a TIFF's last band, which Pillow takes for alpha, is something else, such as infrared.

    Many programs call any fourth band alpha. But a true one leaves most pixels wholly clear or wholly opaque.
    """
    if image.format != "TIFF" or image.mode not in ("RGBA", "LA"):
        return False
    kinds = getattr(image, "tag_v2", {}).get(ExifTags.Base.ExtraSamples)
    clear, *between, solid = image.getchannel("A").histogram()
    return not kinds or (kinds[0] != _PREMULTIPLIED and sum(between) > clear + solid)


def on_ground(image: Image.Image, *, may_be_black: bool) -> Image.Image:
    """As RGB. The ground is white, or black behind light ink. What hides under a transparent pixel is arbitrary."""
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, "black" if may_be_black and _is_light(image) else "white")
    ground.paste(image, mask=image)
    return ground


def _is_light(image: Image.Image) -> bool:
    alpha = image.getchannel("A")
    light = ImageChops.multiply(image.convert("L"), alpha)
    return 255 * ImageStat.Stat(light).sum[0] > _LIGHT_INK * ImageStat.Stat(alpha).sum[0]
