"""Short hashes, by which an image is known again."""

import hashlib
import os
from pathlib import Path

from .frames import Frames
from .images import EncodedImage, ImageSource


def content_hash(source: ImageSource, frames: Frames) -> int:
    """64 bits of the hash of a file's bytes, or of the pixels of an image in memory. `frames` is `source`, decoded."""
    if isinstance(source, EncodedImage):
        digest = hashlib.sha256(source.content)
    elif isinstance(source, str | os.PathLike):
        with Path(source).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    else:
        digest = hashlib.sha256(repr(frames[0].size).encode() + frames[0].tobytes())
    return int.from_bytes(digest.digest()[:8], signed=True)
