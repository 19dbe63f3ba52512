"""Anything that holds an image, decoded to upright 8-bit RGB."""

import io
import os
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

MAX_PIXELS = 80_000_000
HEIC_SUFFIXES = (".heic", ".heif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".pbm", *HEIC_SUFFIXES),
)
_FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"]
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"it has more than the limit of {MAX_PIXELS:,} pixels"

if find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")


class EncodedImage(NamedTuple):
    """A file's content, as data sets hold it."""

    name: str
    content: bytes
    is_clip: bool = False


ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | EncodedImage


class UnreadableImageError(ValueError):
    """An image or a clip is missing, damaged, too large or of an unknown kind."""


def load_image(source: ImageSource) -> Image.Image:
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "an image"
    elif isinstance(source, EncodedImage):
        name = source.name
    elif isinstance(source, str | os.PathLike):
        name = os.fspath(source)
    else:
        raise TypeError(f"An image is a path, a PIL image or a uint8 array, not {type(source).__name__}.")
    try:
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        file = io.BytesIO(source.content) if isinstance(source, EncodedImage) else source
        with Image.open(file, formats=_FORMATS) as image:
            return _upright_rgb(image)
    except Exception as error:  # decoders raise many kinds on damaged files
        raise UnreadableImageError(f"Cannot read {name}: {_reason(name, error)}.") from error


def refuse_too_large(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(_TOO_LARGE)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.dtype != np.uint8:
        raise ValueError(f"An image array must be uint8, from 0 to 255: the range of {array.dtype} is ambiguous.")
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ValueError(f"An image array is [height, width] or [height, width, 1, 3 or 4], not {list(array.shape)}.")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _upright_rgb(image: Image.Image) -> Image.Image:
    refuse_too_large(*image.size)  # known from the header, before any decoding
    if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):  # Pillow gives 16-bit PGM that mode
        raise ValueError("its pixels are 32-bit or floating point, so their range is ambiguous; use 8 or 16 bits")
    image.load()  # which turns a TIFF upright by itself
    # Not ImageOps.exif_transpose, which also rewrites the other tags, and fails on those that cameras mistype.
    if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I"):
        image = _from_16_bit_grey(image)
    if image.has_transparency_data:  # what hides under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_16_bit_grey(image: Image.Image) -> Image.Image:
    """Scale the levels, which Pillow's own conversion would clip to white."""
    levels = np.asarray(image).astype(np.int32)
    levels[levels == image.info.get("transparency", -1)] = 65535
    return Image.fromarray(((levels + 128) // 257).astype(np.uint8))


def _reason(name: str, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if not isinstance(error, UnidentifiedImageError):
        return getattr(error, "strerror", None) or str(error).rstrip(".")
    if name.lower().endswith(HEIC_SUFFIXES) and "HEIF" not in _FORMATS:
        return "HEIC files need this package's [heic] extra"
    return "it is not an image in a supported format"
