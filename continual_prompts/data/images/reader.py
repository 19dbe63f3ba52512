"""The pixels of a data set's images, each decoded once."""

import os
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .cache import PixelCache
from .decoding import USUAL, Decoding
from .depth import Faint
from .frames import Frames, load_frames
from .hashes import content_hash, pixel_checksum
from .inputs import ImageSource, UnreadableImageError, named_errors, plain_source
from .preprocessing import ZOOMING, Augmentation, Preprocessing, draws_mirror
from .scenes import perceptual_hash

Stamp = tuple[int, ...]


class Checked(NamedTuple):
    """What is learned of an image by decoding it."""

    checksum: int
    hash: int
    perceptual_hash: bytes
    faint: Faint | None


class Reader:
    """Reads `sources` by row, from any thread. The cache never changes the pixels that it returns.

    Cached are pictures, as they were decoded, and the squares that a model cuts from them: whichever is smaller, and
    pictures where the model is not known yet or wants random crops.
    """

    def __init__(self, sources: Sequence[ImageSource]) -> None:
        self.sources = sources
        self._cache = PixelCache()
        self._files: dict[int, _WatchedFile] = {}
        self._checked: dict[Decoding, dict[int, Checked]] = defaultdict(dict)

    def check(self, row: int, preprocessing: Preprocessing | None) -> Checked:
        """Decode the image for the model that will read it, or as most models would."""
        decoding = decoding_for(preprocessing)
        self._refuse_changed(row)
        if row not in self._checked[decoding]:
            frames, file_hash = self._decode_and_watch(row, decoding)
            self._checked[decoding][row] = Checked(
                pixel_checksum(frames), file_hash, perceptual_hash(frames), frames.take_faint()
            )
            if preprocessing and not _is_small(frames, preprocessing):
                self._cache.put(preprocessing.key, row, preprocessing.frames(frames).to_array())
            else:
                self._keep_picture(row, frames, decoding)
        return self._checked[decoding][row]

    def frames(self, row: int, decoding: Decoding, rng: random.Random | None = None) -> Frames:
        """The picture. With `rng`, a clip gives random frames, which are decoded each time."""
        return self._kept_picture(row, decoding, rng) or self._decode(row, decoding, rng)

    def squares(
        self, row: int, preprocessing: Preprocessing, augmentation: Augmentation, rng: random.Random | None
    ) -> np.ndarray:
        """`preprocessing.frames` of the source, as uint8 [frames, size, size, 3]."""
        if rng and augmentation in ZOOMING:
            return preprocessing.frames(self._picture_to_crop(row, preprocessing, rng), augmentation, rng).to_array()
        squares = self._kept(preprocessing.key, row, rng)
        if squares is None:
            squares = self._cut(row, preprocessing, rng)
        return squares[:, :, ::-1].copy() if draws_mirror(augmentation, rng) else squares

    def _cut(self, row: int, preprocessing: Preprocessing, rng: random.Random | None) -> np.ndarray:
        kept = self._kept_picture(row, preprocessing.decoding(), rng)
        frames = kept or self._decode(row, preprocessing.decoding(), rng)
        squares = preprocessing.frames(frames).to_array()
        if _is_random(frames, rng):
            return squares
        if not _is_small(frames, preprocessing):
            self._cache.put(preprocessing.key, row, squares)
        elif not kept:
            self._keep_picture(row, frames, preprocessing.decoding())
        return squares

    def _picture_to_crop(self, row: int, preprocessing: Preprocessing, rng: random.Random) -> Frames:
        usual = preprocessing.decoding()
        detailed = preprocessing.decoding("crop")
        if kept := self._kept_picture(row, detailed, rng):
            return kept
        kept = self._kept_picture(row, usual, rng)
        if kept and min(kept[0].size) < (usual.reduced_edge or 0):  # so it was not reduced
            return kept
        frames = self._decode(row, detailed, rng)
        if not _is_random(frames, rng):
            self._keep_picture(row, frames, detailed)
        return frames

    def _decode_and_watch(self, row: int, decoding: Decoding) -> tuple[Frames, int]:
        source = plain_source(self.sources[row])
        if not isinstance(source, str | os.PathLike):
            return load_frames(source, decoding=decoding), content_hash(source)
        with named_errors(os.fspath(source)):
            if Path(source).is_fifo():
                raise ValueError("it is a pipe, not a file")
        stamp = _stamp(source)
        frames = load_frames(source, decoding=decoding)
        file_hash = content_hash(source)
        if _stamp(source) != stamp:
            raise UnreadableImageError(f"Cannot read {os.fspath(source)}: it is still being written.")
        self._files[row] = _WatchedFile(source, stamp, file_hash)
        return frames, file_hash

    def _decode(self, row: int, decoding: Decoding, rng: random.Random | None) -> Frames:
        try:
            return load_frames(self.sources[row], rng, decoding)
        finally:
            self._refuse_changed(row)

    def _kept(self, kind: tuple[object, ...], row: int, rng: random.Random | None) -> np.ndarray | None:
        pixels = self._cache.get(kind, row)
        if pixels is None or _is_random(pixels, rng):
            return None
        self._refuse_changed(row)
        return pixels

    def _kept_picture(self, row: int, decoding: Decoding, rng: random.Random | None) -> Frames | None:
        pixels = self._kept(decoding, row, rng)
        return None if pixels is None else Frames.from_array(pixels)

    def _keep_picture(self, row: int, frames: Frames, decoding: Decoding) -> None:
        if len({frame.size for frame in frames}) == 1:  # a clip may change its resolution midway
            self._cache.put(decoding, row, frames.to_array())

    def _refuse_changed(self, row: int) -> None:
        if file := self._files.get(row):
            file.refuse_changed()


class _WatchedFile:
    __slots__ = ("hash", "path", "stamp")

    def __init__(self, path: str | os.PathLike[str], stamp: Stamp | None, hash: int) -> None:
        self.path = path
        self.stamp = stamp
        self.hash = hash

    def refuse_changed(self) -> None:
        """It is hashed again only after the file system has noted a change, which may be no more than a touch."""
        stamp = _stamp(self.path)
        if stamp != self.stamp and (stamp is None or content_hash(self.path) != self.hash):
            raise UnreadableImageError(f"{os.fspath(self.path)} has changed since it was first read. Start again.")
        self.stamp = stamp


def decoding_for(preprocessing: Preprocessing | None) -> Decoding:
    return preprocessing.decoding() if preprocessing else USUAL


def _stamp(path: str | os.PathLike[str]) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116, since making a Path would cost more than the call
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_random(frames: Frames | np.ndarray, rng: random.Random | None) -> bool:
    return rng is not None and len(frames) > 1


def _is_small(frames: Frames, preprocessing: Preprocessing) -> bool:
    return frames[0].width * frames[0].height < preprocessing.size**2
