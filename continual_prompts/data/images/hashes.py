"""Short hashes, by which an image is known again."""

import hashlib
import os
import zlib

import numpy as np
from PIL import Image

from .decoding import FULL_SIZE
from .depth import is_deep_grey
from .frames import Frames
from .inputs import EncodedImage, ImageSource, named_errors, opened, plain_source
from .pictures import load_image


def content_hash(source: ImageSource) -> int:
    """64 bits of the hash of a file's bytes, or of the pixels of an image in memory. It is the same for every model."""
    source = plain_source(source)
    if isinstance(source, EncodedImage):
        digest = hashlib.sha256(source.content)
    elif isinstance(source, str | os.PathLike):
        with named_errors(os.fspath(source)), opened(source) as file:
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    else:
        digest = hashlib.sha256(_pixels(source))
    return int.from_bytes(digest.digest()[:8], signed=True)


def pixel_checksum(frames: Frames) -> int:
    """63 bits. The low 32 are the CRC that format 1 knew pixels by, and are too few for a large data set."""
    pixels = b"".join(frame.tobytes() for frame in frames)
    return int.from_bytes(hashlib.sha256(pixels).digest()[:4]) >> 1 << 32 | zlib.crc32(pixels)


def crc_in(checksum: int) -> int:
    return checksum % 2**32


def _pixels(image: Image.Image | np.ndarray) -> bytes:
    is_deep = image.dtype != np.uint8 if isinstance(image, np.ndarray) else is_deep_grey(image)
    if is_deep:  # in 8 bits, different pictures may be equally blank
        levels = np.asarray(image, np.float32)
        return repr(levels.shape[:2]).encode() + levels.tobytes()
    picture = load_image(image, FULL_SIZE)
    if np.asarray(picture).min() == 255:  # on a white ground, all drawings in white ink would be alike
        picture = load_image(image, FULL_SIZE._replace(judges_alpha=True))
    return repr(picture.size).encode() + picture.tobytes()
