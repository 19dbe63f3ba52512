"""Anything that holds an image, decoded to upright 8-bit RGB."""

import os
import re
from importlib.util import find_spec
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from . import depth
from .colour import has_measured_band, in_srgb, on_ground
from .costs import MAX_PIXELS, refuse_costly, refuse_too_large
from .decoding import USUAL, Decoding
from .inputs import EncodedImage, ImageSource, lock_of, named_errors, opened, plain_source

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".pbm", *HEIC_SUFFIXES),
)
FAINT = "faint"  # the key in a decoded image's `info` of its `depth.Faint`, if it is that
_FORMATS = ["PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"]
_JPEG_START = b"\xff\xd8\xff"
_HEIC_START = re.compile(rb"....ftyp(hei|hev|mif|msf)", re.DOTALL)
_JPEG_BLOCK = 2**24  # bytes; between Pillow's usual small blocks, a thread would wait for the GIL
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

if find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")


def load_image(source: ImageSource, decoding: Decoding = USUAL) -> Image.Image:
    source = plain_source(source)
    if isinstance(source, np.ndarray):
        source = _from_array(source, decoding)
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "an image"
        with named_errors(name), lock_of(source):
            if getattr(source, "tile", None) and getattr(source, "fp", None) is None:
                raise ValueError("it was closed before its pixels were read; pass its path, or keep it open")
            refuse_costly(source)
            return _upright_rgb(source, decoding, name)
    name = source.name if isinstance(source, EncodedImage) else os.fspath(source)
    with named_errors(name), opened(source) as file, _identified(file, decoding) as image:
        return _upright_rgb(image, decoding, name, file if depth.is_deep_colour(image) else None)


def reduced(picture: Image.Image, decoding: Decoding) -> Image.Image:
    """By averaging blocks of pixels. That is a coarse filter, so it leaves twice the edge for the fine one."""
    factor = min(picture.size) // (2 * decoding.reduced_edge) if decoding.reduced_edge else 1
    return picture.reduce(factor) if factor > 1 else picture


def _from_array(array: np.ndarray, decoding: Decoding) -> Image.Image:
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)) or not array.size:
        raise ValueError(f"An image array is [height, width] or [height, width, 1, 3 or 4], not {list(array.shape)}.")
    levels = array[..., 0] if array.shape[2:] == (1,) else array
    if levels.dtype == np.uint8:
        return Image.fromarray(levels)
    if decoding.pixel_range and levels.ndim == 2:
        return Image.fromarray(levels.astype(np.uint16 if levels.dtype == np.uint16 else np.float32))
    raise ValueError(f"An image array must be uint8, from 0 to 255: the range of {array.dtype} is ambiguous.")


def _identified(file: IO[bytes], decoding: Decoding) -> ImageFile.ImageFile:
    """The image with only its header read."""
    start = file.read(16)
    file.seek(0)
    try:
        # Image.open would refuse a JPEG of 200 megapixels, at whatever scale it is to be read.
        image = JpegImageFile(file) if start.startswith(_JPEG_START) else Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels") from error
    except (UnidentifiedImageError, SyntaxError) as error:
        if _HEIC_START.match(start) and "HEIF" not in _FORMATS:
            raise ValueError("HEIC files need this package's [heic] extra") from error
        raise ValueError("it is not an image in a supported format") from error
    refuse_costly(image, is_reduced=bool(decoding.reduced_edge))
    if isinstance(image, JpegImageFile):
        image.decodermaxblock = _JPEG_BLOCK
        if decoding.reduced_edge:
            image.draft(None, (decoding.reduced_edge, decoding.reduced_edge))
            refuse_too_large(*image.size)
    return image


def _upright_rgb(
    image: Image.Image, decoding: Decoding, name: str, deep_colour_file: IO[bytes] | None = None
) -> Image.Image:
    """A new image, with none of the tags that would have it turned or converted again."""
    image.load()  # which turns a TIFF upright by itself
    # Not ImageOps.exif_transpose, which also rewrites the other tags, and fails on those that cameras mistype.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    profile = image.info.get("icc_profile") if decoding.colour_profiles else None
    ignores_alpha = decoding.judges_alpha and has_measured_band(image)
    faint = None
    if depth.is_deep_grey(image):
        image, faint = depth.from_deep_grey(image, decoding, name)
    elif deep_colour_file:
        image, faint = depth.from_deep_colour(image, deep_colour_file, decoding, name)
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"  # as its profile's
    if image.has_transparency_data and not ignores_alpha:
        image = on_ground(image, may_be_black=decoding.judges_alpha)
    picture = in_srgb(reduced(image if image.mode == mode else image.convert(mode), decoding), profile)
    picture.info = {FAINT: faint} if faint else {}
    return picture if turn is None else picture.transpose(turn)
