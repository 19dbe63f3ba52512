"""Labelled images, and parts and unions of them."""

import hashlib
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .batches import in_threads, progress_bar
from .images.decoding import FULL_SIZE, USUAL, Decoding
from .images.depth import warn_of_faint
from .images.frames import Frames
from .images.hashes import crc_in, pixel_checksum
from .images.inputs import EncodedImage, ImageSource
from .images.preprocessing import Augmentation, Preprocessing
from .images.reader import Checked, Reader

_COLUMNS = ("labels", "checksums", "hashes", "perceptual_hashes")


@dataclass(frozen=True, repr=False)
class LabelledImages:
    """Images that are known to be readable, with their classes. Their pixels lie in a bounded cache."""

    sources: Sequence[ImageSource]
    rows: Sequence[int]  # the sources in use
    labels: Sequence[str]  # one for each of `rows`, as are the checksums of the pixels
    checksums: Sequence[int]
    hashes: Sequence[int]  # of each one's content, as it was when it was checked
    perceptual_hashes: Sequence[bytes]
    class_names: Sequence[str]
    name: str | None = None  # of the file, folder or Hub data set, with no folders above it
    decoding: Decoding = USUAL  # by which the checksums were made
    reader: Reader = field(default_factory=lambda: Reader([]), compare=False)  # shared with the parts of these images

    def __post_init__(self) -> None:
        if self.reader.sources is not self.sources:
            object.__setattr__(self, "reader", Reader(self.sources))

    def __len__(self) -> int:
        return len(self.rows)

    def image(self, index: int) -> ImageSource:
        return self.sources[self.rows[index]]

    def frames(self, index: int, rng: random.Random | None = None) -> Frames:
        """The image, decoded as it was for the check. `rng` is for training, which draws a clip's frames at random."""
        reader, row = self.place(index)
        return reader.frames(row, self.decoding, rng)

    def squares(
        self,
        index: int,
        preprocessing: Preprocessing,
        augmentation: Augmentation = "none",
        rng: random.Random | None = None,
    ) -> np.ndarray:
        """`preprocessing.frames` of the image, as uint8 [frames, size, size, 3]."""
        reader, row = self.place(index)
        return reader.squares(row, preprocessing, augmentation, rng)

    def checked_for(self, preprocessing: Preprocessing) -> Self:
        """With the checksums of the pixels that this model sees. If it decodes otherwise, they are decoded again."""
        if preprocessing.decoding() == self.decoding:
            return self

        def check(index: int) -> Checked:
            reader, row = self.place(index)
            return reader.check(row, preprocessing)

        checked = list(progress_bar(in_threads(check, range(len(self))), "checking images", len(self)))
        warn_of_faint([one.faint for one in checked if one.faint])
        checksums = [one.checksum for one in checked]
        perceptual = [one.perceptual_hash for one in checked]
        return replace(self, checksums=checksums, perceptual_hashes=perceptual, decoding=preprocessing.decoding())

    @cached_property
    def digest(self) -> str:
        return self._digest(self.checksums)

    @cached_property
    def digest_of_format_1(self) -> str:
        """`digest`, from full-size pixels. Unless they were checked for a model of that format, they are decoded."""
        if self.decoding == FULL_SIZE:
            return self.digest
        checksums = in_threads(self._checksum_at_full_size, range(len(self)))
        return self._digest(list(progress_bar(checksums, "comparing images", len(self))))

    def where(self, keep: Iterable[bool]) -> Self:
        kept = [index for index, wanted in enumerate(keep) if wanted]
        columns: dict[str, Any] = {name: [getattr(self, name)[index] for index in kept] for name in ("rows", *_COLUMNS)}
        present = set(columns["labels"])
        return replace(self, **columns, class_names=[name for name in self.class_names if name in present])

    def with_classes(self, new_names: Mapping[str, str]) -> Self:
        """The images of the given classes alone, with those classes renamed and in that order."""
        part = self.where(label in new_names for label in self.labels)
        present = set(part.class_names)
        class_names = [new for old, new in new_names.items() if old in present]
        return replace(part, labels=[new_names[label] for label in part.labels], class_names=class_names)

    @classmethod
    def joined(cls, parts: Sequence["LabelledImages"]) -> Self:
        columns: dict[str, Any] = {name: [one for part in parts for one in getattr(part, name)] for name in _COLUMNS}
        class_names = list(dict.fromkeys(name for part in parts for name in part.class_names))
        sources = _Chain(parts)
        decoding = parts[0].decoding if parts else USUAL
        return cls(sources, range(len(sources)), **columns, class_names=class_names, decoding=decoding)

    def place(self, index: int) -> tuple[Reader, int]:
        """The reader that has checked the image, and its row there."""
        row = self.rows[index]
        if isinstance(self.sources, _Chain):
            part, place = self.sources.places[row]
            return part.place(place)
        return self.reader, row

    def _digest(self, checksums: Sequence[int]) -> str:
        return hashlib.sha256(repr((list(map(crc_in, checksums)), self.labels)).encode()).hexdigest()

    def _checksum_at_full_size(self, index: int) -> int:
        reader, row = self.place(index)
        return pixel_checksum(reader.frames(row, FULL_SIZE))


def file_of(images: LabelledImages, index: int) -> str:
    """The image's file, or its place in the data if it has none."""
    source = images.image(index)
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, EncodedImage):
        return source.name
    return str(getattr(source, "filename", "") or f"image {images.rows[index]}")


class _Chain(Sequence[ImageSource]):
    def __init__(self, parts: Sequence[LabelledImages]) -> None:
        self.places = [(part, index) for part in parts for index in range(len(part))]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        part, place = self.places[index]
        return part.image(place)
