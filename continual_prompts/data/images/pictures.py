"""Anything that holds an image or a clip, decoded to frames of upright 8-bit sRGB."""

import io
import os
import random
import re
from functools import lru_cache
from importlib.util import find_spec
from typing import IO, NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageFile, ImageOps, ImageStat, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from . import clips, depth
from .costs import MAX_PIXELS, refuse_costly, refuse_too_large
from .inputs import EncodedImage, ImageSource, lock_of, name_of, named_errors, opened, plain_source

SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".heic", ".heif", ".hif", *clips.SUFFIXES),
)
USUAL_EDGE = 320  # pixels; a 12-megapixel JPEG keeps this at an eighth of its size, and it serves inputs of 224
_FAINT = "faint"  # the key in a decoded image's `info`, which resizing hands on
_FORMATS = ["PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"]
_JPEG_START = b"\xff\xd8\xff"
_HEIC_START = re.compile(rb"....ftyp(hei|hev|mif|msf)", re.DOTALL)
_JPEG_BLOCK = 2**24  # bytes; between Pillow's usual small blocks, a thread would wait for the GIL
_LIGHT_INK = 200  # of 255; what is lighter on average would fade into a white ground
_PREMULTIPLIED = 1  # among a TIFF's kinds of extra samples

if find_spec("pillow_heif"):
    import pillow_heif

    pillow_heif.register_heif_opener()
    _FORMATS.append("HEIF")


class Decoding(NamedTuple):
    """The choices on which the pixels depend, and which a model therefore saves. The defaults are format 1's."""

    reduced_edge: int | None = None  # a large picture is shrunk, but its shorter edge keeps at least this many pixels
    colour_profiles: bool = False  # whether an ICC profile is converted to sRGB
    declared_depth: bool = False  # whether a 12-bit TIFF is scaled as one, and not as 16 bits
    pixel_range: tuple[float, ...] | None = None  # the levels of deep pixels that become black and white
    judges_alpha: bool = False  # whether light ink gets a black ground, and a TIFF's infrared band is no alpha


FULL_SIZE = Decoding()
USUAL = Decoding(USUAL_EDGE, colour_profiles=True, declared_depth=True, judges_alpha=True)  # of most new models


class Frames(tuple[Image.Image, ...]):
    """An image alone, or a frame from each segment of a clip."""

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        return cls(map(Image.fromarray, array))

    def to_array(self) -> np.ndarray:
        """Uint8 [frames, height, width, 3]."""
        return np.stack([np.asarray(frame) for frame in self])

    @property
    def faint(self) -> depth.Faint | None:
        return self[0].info.get(_FAINT)


def load_frames(source: ImageSource | Frames, rng: random.Random | None = None, decoding: Decoding = USUAL) -> Frames:
    """`rng` is for training, which draws a clip's frames at random."""
    if isinstance(source, Frames):
        return source
    source = plain_source(source)
    if isinstance(source, EncodedImage | str | os.PathLike) and clips.is_clip(source):
        return Frames(_reduced(frame, decoding) for frame in clips.load_clip(source, rng))
    return Frames([load_image(source, decoding)])


def load_image(source: ImageSource, decoding: Decoding = USUAL) -> Image.Image:
    source = plain_source(source)
    if isinstance(source, np.ndarray):
        source = _from_array(source, decoding)
    if isinstance(source, Image.Image):
        name = name_of(source) or "an image"
        with named_errors(name), lock_of(source):
            if getattr(source, "tile", None) and getattr(source, "fp", None) is None:
                raise ValueError("it was closed before its pixels were read; pass its path, or keep it open")
            refuse_costly(source)
            return _upright_rgb(source, decoding, name)
    with opened(source) as file, _identified(file, decoding) as image:
        return _upright_rgb(image, decoding, name_of(source), file if depth.is_deep_colour(image) else None)


def _reduced(picture: Image.Image, decoding: Decoding) -> Image.Image:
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
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    profile = image.info.get("icc_profile") if decoding.colour_profiles else None
    ignores_alpha = decoding.judges_alpha and _has_measured_band(image)
    faint = None
    if depth.is_deep_grey(image):
        image, faint = depth.from_deep_grey(image, name, decoding.pixel_range, decoding.declared_depth)
    elif deep_colour_file:
        image, faint = depth.from_deep_colour(image, name, decoding.pixel_range, deep_colour_file)
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in ("1", "L", "LA") else "RGB"  # as its profile's
    if image.has_transparency_data and not ignores_alpha:
        image = _on_ground(image, may_be_black=decoding.judges_alpha)
    picture = _in_srgb(_reduced(image if image.mode == mode else image.convert(mode), decoding), profile)
    picture.info = {_FAINT: faint} if faint else {}
    picture.getexif()[ExifTags.Base.Orientation] = orientation  # alone, since turning fails on tags that are mistyped
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    """A new image in the colours in which base models have seen the world, from a grey, RGB or CMYK one."""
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


def _has_measured_band(image: Image.Image) -> bool:
    """Whether a TIFF's last band, which Pillow takes for alpha, is something else, such as infrared.

    Many programs call any fourth band alpha. But a true one leaves most pixels wholly clear or wholly opaque.
    """
    if image.format != "TIFF" or image.mode not in ("RGBA", "LA"):
        return False
    kinds = getattr(image, "tag_v2", {}).get(ExifTags.Base.ExtraSamples)
    clear, *between, solid = image.getchannel("A").histogram()
    return not kinds or (kinds[0] != _PREMULTIPLIED and sum(between) > clear + solid)


def _on_ground(image: Image.Image, *, may_be_black: bool) -> Image.Image:
    """As RGB. The ground is white, or black behind light ink. What hides under a transparent pixel is arbitrary."""
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, "black" if may_be_black and _is_light(image) else "white")
    ground.paste(image, mask=image)
    return ground


def _is_light(image: Image.Image) -> bool:
    alpha = image.getchannel("A")
    light = ImageChops.multiply(image.convert("L"), alpha)
    return 255 * ImageStat.Stat(light).sum[0] > _LIGHT_INK * ImageStat.Stat(alpha).sum[0]
