"""Pixels of more than 8 bits, as microscopes, scanners and thermal cameras write them."""

import logging
import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile

from .costs import MAX_SLOW_PIXELS, refuse_too_large

logger = logging.getLogger(__name__)

_NEARLY_BLACK = 32  # of 255; 12 bits that are stored as 16 reach 16
_BLANK = 8  # levels of 255 between a picture's darkest and brightest parts
_OUTLIERS = 0.001  # the share of pixels at either end that may be dead or hot
_WIDE_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")  # Pillow's names of such layouts, which end in the byte order


class Faint(NamedTuple):
    """A deep picture that comes out blank or nearly black, with the levels that it holds."""

    name: str
    bits: int
    low: float
    high: float


PixelRange = tuple[float, ...] | None
Shallow = tuple[Image.Image, Faint | None]  # in 8 bits


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode == "F" or image.mode.startswith("I")


def is_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Of an image that is not decoded yet. Pillow will keep only the high byte of each level."""
    return any(_WIDE_COLOUR.fullmatch(_layout(tile.args)) for tile in image.tile)


def from_deep_grey(image: Image.Image, name: str, pixel_range: PixelRange, declared_depth: bool) -> Shallow:
    """Pillow's own conversion would clip the levels to white."""
    tiff_tags = getattr(image, "tag_v2", {}) if declared_depth else {}
    is_wide = image.mode == "F" or (image.mode == "I" and image.format != "PPM")  # Pillow gives 16-bit PGM that mode
    bits = 32 if is_wide else tiff_tags.get(ExifTags.Base.BitsPerSample, [16])[0]
    if bits == 32 and not pixel_range:
        raise ValueError(
            "its pixels are 32-bit, signed or floating point, so their range is ambiguous; "
            "use 8 or 16 bits, or a model with the setting pixel_range"
        )
    levels = np.asarray(image)
    black, white = pixel_range or (0, 2**bits - 1)
    picture = Image.fromarray(_scaled(levels, black, white))
    if "transparency" in image.info:
        picture.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return picture, _faint(name, bits, levels, black, white)


def from_deep_colour(image: Image.Image, name: str, pixel_range: PixelRange, file: IO[bytes]) -> Shallow:
    """`image` is `file`, decoded. Its low bytes take a second decoding, so they are read only where they matter."""
    high_bytes = np.asarray(image)[..., :3]
    if not pixel_range and not _is_faint(*_extent(high_bytes)):
        return image, None
    refuse_too_large(*image.size, MAX_SLOW_PIXELS)
    levels = high_bytes.astype(np.uint16) << 8 | _low_bytes(file)[..., :3]
    black, white = pixel_range or (0, 2**16 - 1)
    if pixel_range:
        image = Image.merge(image.mode, [*Image.fromarray(_scaled(levels, black, white)).split(), *image.split()[3:]])
    return image, _faint(name, 16, levels, black, white)


def warn_of_faint(pictures: Iterable[Faint | None]) -> None:
    """With an entry for each image, and one warning for all."""
    if found := [faint for faint in pictures if faint]:
        logger.warning(_described(found))


def refuse_faint_classes(pictures: Sequence[Faint | None], labels: Sequence[str]) -> None:
    """With an entry for each image. A few dark frames are part of a class, but not most of it."""
    found = [faint for faint in pictures if faint]
    sizes = Counter(labels)
    for label, count in Counter(label for label, faint in zip(labels, pictures, strict=True) if faint).items():
        if 2 * count > sizes[label] and len(found) > 1:
            raise ValueError(
                f"The class {label!r} would be learned from blank pictures. {_described(found)} "
                "To teach a model that exists, convert the pictures to 8 bits."
            )


def _described(pictures: Sequence[Faint]) -> str:
    first = pictures[0]
    more = f", as do {len(pictures) - 1:,} more" if len(pictures) > 1 else ""
    low = min(picture.low for picture in pictures)
    high = max(picture.high for picture in pictures)
    return (
        f"The {first.bits}-bit picture {first.name} comes out blank or nearly black{more}: the levels lie between "
        f"{low:g} and {high:g}. Give a model the levels of black and white when you create it, "
        f"as in pixel_range = [{low:g}, {high:g}]."
    )


def _scaled(levels: np.ndarray, black: float, white: float) -> np.ndarray:
    scaled = levels.astype(np.float32)  # the only copy of that size
    scaled -= black
    scaled *= 255 / (white - black)
    return np.fmax(scaled, 0, out=scaled).clip(max=255, out=scaled).round(out=scaled).astype(np.uint8)  # NaN is black


def _faint(name: str, bits: int, levels: np.ndarray, black: float, white: float) -> Faint | None:
    low, high = _extent(levels)
    darkest, brightest = _scaled(np.array([low, high]), black, white).tolist()
    has_content = low < high  # otherwise no range would show anything
    return Faint(name, bits, low, high) if has_content and _is_faint(darkest, brightest) else None


def _is_faint(darkest: float, brightest: float) -> bool:
    return brightest < _NEARLY_BLACK or brightest - darkest < _BLANK


def _extent(levels: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest level of a sample, outliers aside unless they are all that the picture shows."""
    stride = 1 + math.isqrt(levels.size) // 512
    sample = levels[::stride, ::stride]
    ordered = np.sort(sample[np.isfinite(sample)])
    outliers = int(_OUTLIERS * len(ordered))
    if len(ordered) and ordered[outliers] < ordered[-1 - outliers]:
        return float(ordered[outliers]), float(ordered[-1 - outliers])
    finite = levels[np.isfinite(levels)]
    return (float(finite.min()), float(finite.max())) if len(finite) else (0, 0)


def _low_bytes(file: IO[bytes]) -> np.ndarray:
    """Told that the bytes lie in the other order, Pillow keeps those that it would have dropped."""
    other_order = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with Image.open(file) as image:
        for index, tile in enumerate(image.tile):
            layout = _WIDE_COLOUR.sub(lambda match: match[1] + other_order[match[2]], _layout(tile.args))
            image.tile[index] = tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
        return np.asarray(image)


def _layout(decoder_arguments: object) -> str:
    return str(decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments)
