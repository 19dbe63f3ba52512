"""The limits that keep the decoding of one picture to about 1 GB of memory. All are known before it starts."""

import re
from collections.abc import Iterator
from itertools import islice

from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from .inputs import content_of

MAX_PIXELS = 80_000_000
MAX_EDGE = 1_000_000  # each row and each column costs as much as many pixels
MAX_JPEG_PIXELS = 250_000_000  # of one scan, which is decoded at reduced scale. Several are gathered at full size.
MAX_JPEG_SCANS = 100  # each passes over the whole picture, and encoders write about 10
MAX_COPIED_PIXELS = 52_000_000  # for the decoders that hold several copies
MAX_SLOW_PIXELS = 40_000_000  # for those that Pillow has written in Python, and for 16-bit colour that is read twice
_COPYING_FORMATS = ("WEBP", "AVIF")
_JPEG_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])(..)(.)", re.DOTALL)  # its kind, length and first byte


def refuse_too_large(width: int, height: int, limit: int = MAX_PIXELS) -> None:
    if width * height > limit:
        raise ValueError(f"it has more than the limit of {limit:,} pixels")
    if max(width, height) > MAX_EDGE:
        raise ValueError(f"it is longer than the limit of {MAX_EDGE:,} pixels")


def refuse_costly(image: Image.Image, *, is_reduced: bool = False) -> None:
    limit = MAX_COPIED_PIXELS if image.format in _COPYING_FORMATS else MAX_PIXELS
    if any(tile.codec_name in Image.DECODERS for tile in getattr(image, "tile", ())):
        limit = MAX_SLOW_PIXELS
    if isinstance(image, JpegImageFile) and image.tile and image.fp:
        scans = _channels_by_scan(content_of(image.fp))
        if next(scans, 0) == image.layers and not image.info.get("progressive"):
            limit = MAX_JPEG_PIXELS if is_reduced else limit
        elif list(islice(scans, MAX_JPEG_SCANS - 1, MAX_JPEG_SCANS)):
            raise ValueError(f"it has more than the limit of {MAX_JPEG_SCANS} scans")
    refuse_too_large(*image.size, limit)
    tags = getattr(image, "tag_v2", {})  # a TIFF's tile may be larger than its picture
    refuse_too_large(tags.get(ExifTags.Base.TileWidth, 0), tags.get(ExifTags.Base.TileLength, 0))


def _channels_by_scan(jpeg: bytes) -> Iterator[int]:
    place = 0
    while (marker := _JPEG_MARKER.search(jpeg, place)) and marker[1] != b"\xd9":  # anything may follow the end
        if marker[1] == b"\xda":
            yield marker[3][0]
        place = marker.start(2) + int.from_bytes(marker[2])
