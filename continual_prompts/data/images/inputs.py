"""What may hold an image: a path, bytes, base64 text, an open file or pixels. Errors name it."""

import base64
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import IO, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from PIL import Image

# A data URI, or base64 that starts as JPEG, PNG, GIF, RIFF, TIFF, BMP, PNM, MP4 and its kin, or Matroska do.
_BASE64 = re.compile(
    r"\s*(?:data:[^,]*;base64,|(?=[/_]9j|iVBO|R0lG|UklG|SUk|TU0A|Qk|UD|AAA|GkXf)(?=\S{32}))([\w\s+/=-]*)", re.ASCII
)
_QUOTED = 300  # characters of a name or a reason

# Several threads may come to read the caller's open files and lazy images, and more than once.
_guard = Lock()
_locks: WeakValueDictionary[int, Lock] = WeakValueDictionary()
_drained: WeakKeyDictionary[IO[bytes], bytes] = WeakKeyDictionary()


class EncodedImage(NamedTuple):
    """A file's content, as data sets hold it."""

    name: str
    content: bytes
    is_clip: bool = False


FileSource = str | os.PathLike[str] | EncodedImage
PlainSource = FileSource | Image.Image | np.ndarray
ImageSource = PlainSource | bytes | bytearray | memoryview | IO[bytes]


class UnreadableImageError(ValueError):
    """An image or a clip is missing, damaged, too large or of an unknown kind. The message names it.

    Example:
        ```python
        try:
            model.predict([upload])
        except UnreadableImageError as error:
            print(error)
        ```
    """


def plain_source(source: Any) -> PlainSource:
    """`source`, with bytes, base64 text and file objects as an `EncodedImage`."""
    if isinstance(source, str) and (text := _BASE64.fullmatch(source)) and not os.path.lexists(source):
        with named_errors("the given base64 text"):
            return EncodedImage("the given base64 text", base64.urlsafe_b64decode(text[1] + "=="))
    if isinstance(source, str | os.PathLike | Image.Image | np.ndarray | EncodedImage):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return EncodedImage("the given bytes", bytes(source))
    if isinstance(source, io.TextIOBase):
        raise TypeError('An image file must be opened in binary mode, as by open(path, "rb").')
    if not hasattr(source, "read"):
        kinds = "a path, bytes, a binary file, a PIL image or a uint8 array"
        raise TypeError(f"An image is {kinds}, not {type(source).__name__}.")
    name = source.name if isinstance(getattr(source, "name", None), str) else "the given file"
    with named_errors(name):
        return EncodedImage(name, content_of(source))


def name_of(source: ImageSource) -> str:
    """Empty for pixels that came from no file."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    return source.name if isinstance(source, EncodedImage) else str(getattr(source, "filename", ""))


@contextmanager
def opened(source: FileSource) -> Iterator[IO[bytes]]:
    """As a file that can seek. Whatever fails while it is open makes the image unreadable."""
    with (
        named_errors(name_of(source)),
        io.BytesIO(source.content) if isinstance(source, EncodedImage) else Path(source).open("rb") as file,
    ):
        yield file if file.seekable() else io.BytesIO(file.read())


@contextmanager
def named_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise many kinds on damaged files
        reason = getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__
        raise UnreadableImageError(f"Cannot read {shortened(name)}: {shortened(reason)}.") from error


def shortened(text: str) -> str:
    return text if len(text) <= _QUOTED else f"{text[:60]}...{text[-60:]}"


def lock_of(shared: object) -> Lock:
    """The same lock for all who hold or await it at one time."""
    with _guard:
        return _locks.setdefault(id(shared), Lock())


def content_of(file: IO[bytes]) -> bytes:
    """All of it, with its position left alone. What a pipe or a download gave is remembered while that object lives."""
    with lock_of(file):
        if not hasattr(file, "seek") or (hasattr(file, "seekable") and not file.seekable()):
            _drained[file] = file.read() or _drained.get(file, b"")  # a pipe may have brought another image since
            return _drained[file]
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
        return content


def is_one_image(images: Any) -> bool:
    is_array = isinstance(images, np.ndarray) and images.ndim < 4
    is_file = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(images, "read")
    return is_array or is_file or isinstance(images, Image.Image)
