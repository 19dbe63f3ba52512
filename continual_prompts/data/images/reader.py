"""The pixels of a data set's images, each decoded once, and the hashes by which an image is known again."""

import hashlib
import logging
import os
import random
import zlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..batches import in_threads, progress_bar
from .cache import PixelCache
from .depth import Faint, is_deep_grey, warn_of_faint
from .inputs import EncodedImage, ImageSource, PlainSource, UnreadableImageError, named_errors, opened, plain_source
from .pictures import FULL_SIZE, Decoding, Frames, load_frames, load_image
from .preprocessing import ZOOMING, Augmentation, Preprocessing, draws_mirror
from .scenes import perceptual_hash

logger = logging.getLogger(__name__)


class Checked(NamedTuple):
    """What is learned of an image by decoding it."""

    checksum: int
    perceptual_hash: bytes
    faint: Faint | None


class Reader:
    """Reads the image in one `row` of `sources`, from any thread. The cache never changes the pixels that it returns.

    Cached is the picture as it was decoded, or the square that a model cuts from it: whichever is smaller, and the
    picture where the model is not known yet or wants random crops.
    """

    def __init__(self, sources: Sequence[ImageSource], row: int, cache: PixelCache) -> None:
        self.sources = sources
        self.row = row
        self.hash = 0  # of the content, as it was at the first check
        self.checked: dict[Decoding, Checked] = {}
        self._cache = cache
        self._file: str | None = None
        self._stamp: tuple[int, ...] | None = None

    def check(self, decoding: Decoding, preprocessing: Preprocessing | None) -> Checked:
        """`preprocessing` is that of the model which will read the image, if it is known."""
        self._refuse_changed()
        if decoding not in self.checked:
            picture = self._decode(decoding) if self.checked else self._decode_and_watch(decoding)
            self.checked[decoding] = Checked(pixel_checksum(picture), perceptual_hash(picture), picture.faint)
            if preprocessing and not _is_small(picture, preprocessing):
                self._keep(preprocessing.key, preprocessing.frames(picture))
            else:
                self._keep(decoding, picture)
        return self.checked[decoding]

    def picture(self, decoding: Decoding, rng: random.Random | None = None, *, keep: bool = False) -> Frames:
        """With `rng`, a clip gives random frames, which are decoded each time."""
        if (pixels := self._kept(decoding, rng)) is not None:
            return Frames.from_array(pixels)
        picture = self._decode(decoding, rng)
        if keep:
            self._keep(decoding, picture, rng)
        return picture

    def squares(
        self, preprocessing: Preprocessing, augmentation: Augmentation, rng: random.Random | None
    ) -> np.ndarray:
        if rng and augmentation in ZOOMING:
            return preprocessing.frames(self._picture_to_crop(preprocessing, rng), augmentation, rng).to_array()
        if (squares := self._kept(preprocessing.key, rng)) is None:
            picture = self.picture(preprocessing.decoding(), rng)
            cut = preprocessing.frames(picture)
            if _is_small(picture, preprocessing):
                self._keep(preprocessing.decoding(), picture, rng)
            else:
                self._keep(preprocessing.key, cut, rng)
            squares = cut.to_array()
        return squares[:, :, ::-1].copy() if draws_mirror(augmentation, rng) else squares

    def _picture_to_crop(self, preprocessing: Preprocessing, rng: random.Random) -> Frames:
        usual = preprocessing.decoding()
        detailed = preprocessing.decoding("crop")
        pixels = None if self._cache.has(detailed, self.row) else self._kept(usual, rng)
        if pixels is not None and min(pixels.shape[1:3]) < (usual.reduced_edge or 0):  # so it was not reduced
            return Frames.from_array(pixels)
        return self.picture(detailed, rng, keep=True)

    def _decode_and_watch(self, decoding: Decoding) -> Frames:
        source = plain_source(self.sources[self.row])
        if isinstance(source, str | os.PathLike):
            self._file = os.fspath(source)
            self._stamp = _stamp(self._file)
            with named_errors(self._file):
                if Path(source).is_fifo():
                    raise ValueError("it is a pipe, not a file")
        picture = load_frames(source, decoding=decoding)
        self.hash = content_hash(source)
        if self._file and _stamp(self._file) != self._stamp:
            raise UnreadableImageError(f"Cannot read {self._file}: it is still being written.")
        return picture

    def _decode(self, decoding: Decoding, rng: random.Random | None = None) -> Frames:
        try:
            return load_frames(self.sources[self.row], rng, decoding)
        finally:
            self._refuse_changed()

    def _kept(self, kind: Hashable, rng: random.Random | None) -> np.ndarray | None:
        pixels = self._cache.get(kind, self.row)
        if pixels is None or (rng and len(pixels) > 1):
            return None
        self._refuse_changed()
        return pixels

    def _keep(self, kind: Hashable, frames: Frames, rng: random.Random | None = None) -> None:
        is_random = rng and len(frames) > 1
        is_even = len({frame.size for frame in frames}) == 1  # a clip may change its resolution midway
        if is_even and not is_random and not self._cache.has(kind, self.row):
            self._cache.put(kind, self.row, frames.to_array())

    def _refuse_changed(self) -> None:
        """A file is hashed again only after the file system has noted a change, which may be no more than a touch."""
        if self._file and (stamp := _stamp(self._file)) != self._stamp:
            if stamp is None or content_hash(self._file) != self.hash:
                raise UnreadableImageError(f"{self._file} has changed since it was first read. Start again.")
            self._stamp = stamp


def readers_of(sources: Sequence[ImageSource]) -> list[Reader]:
    cache = PixelCache()
    return [Reader(sources, row, cache) for row in range(len(sources))]


def check_all(
    readers: Sequence[Reader], decoding: Decoding, preprocessing: Preprocessing | None, skip_unreadable: bool = False
) -> list[Reader]:
    """Those whose image decodes."""

    def complaint(reader: Reader) -> str | None:
        try:
            reader.check(decoding, preprocessing)
        except UnreadableImageError as error:
            return str(error)  # without the traceback, which holds the image
        return None

    errors = list(filter(None, progress_bar(in_threads(complaint, readers), "checking images", len(readers))))
    if errors and not skip_unreadable:
        more = f" There are {len(errors) - 5} more." if len(errors) > 5 else ""
        raise UnreadableImageError(
            f"{' '.join(errors[:5])}{more} To go on without such images, use --skip-unreadable "
            "or load_images(data, skip_unreadable=True)."
        )
    for error in errors:
        logger.warning("%s Skipped.", error)
    readable = [reader for reader in readers if decoding in reader.checked]
    if errors and not readable:
        raise ValueError("The data holds no images that can be read.")
    warn_of_faint(reader.checked[decoding].faint for reader in readable)
    return readable


def content_hash(source: PlainSource) -> int:
    """64 bits of the hash of a file's bytes, or of the pixels of an image in memory. It is the same for every model."""
    if isinstance(source, EncodedImage):
        digest = hashlib.sha256(source.content)
    elif isinstance(source, str | os.PathLike):
        with opened(source) as file:
            digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    else:
        digest = hashlib.sha256(_pixels(source))
    return int.from_bytes(digest.digest()[:8], signed=True)


def pixel_checksum(frames: Frames) -> int:
    """63 bits. The low 32 are the CRC that format 1 knew pixels by, and are too few for a large data set."""
    pixels = b"".join(frame.tobytes() for frame in frames)
    return int.from_bytes(hashlib.sha256(pixels).digest()[:4]) >> 1 << 32 | zlib.crc32(pixels)


def _pixels(image: Image.Image | np.ndarray) -> bytes:
    is_deep = image.dtype != np.uint8 if isinstance(image, np.ndarray) else is_deep_grey(image)
    if is_deep:  # in 8 bits, different pictures may be equally blank
        levels = np.asarray(image, np.float32)
        return repr(levels.shape[:2]).encode() + levels.tobytes()
    picture = load_image(image, FULL_SIZE)
    if np.asarray(picture).min() == 255:  # on a white ground, all drawings in white ink would be alike
        picture = load_image(image, FULL_SIZE._replace(judges_alpha=True))
    return repr(picture.size).encode() + picture.tobytes()


def _stamp(file: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(file)  # noqa: PTH116, since making a Path would cost more than the call
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_small(picture: Frames, preprocessing: Preprocessing) -> bool:
    return picture[0].width * picture[0].height < preprocessing.size**2
