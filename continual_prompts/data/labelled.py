"""Labelled images, and parts and unions of them."""

import hashlib
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from .batches import in_threads, progress_bar
from .images.inputs import ImageSource, name_of
from .images.pictures import FULL_SIZE, USUAL, Decoding, Frames
from .images.preprocessing import Augmentation, Preprocessing
from .images.reader import Reader, check_all, pixel_checksum


@dataclass(frozen=True, repr=False)
class LabelledImages:
    """What `load_images` returns: images that are known to be readable, with their classes.

    It can stand wherever labelled data can, and `len` counts its images. Their pixels lie in a bounded cache.

    Attributes:
        labels: Each image's class. There are none if the images were given without.
        class_names: Each class once, in the order in which a task learns them.
        name: Of the file, folder or Hub data set, with no folders above it.

    Example:
        ```python
        images = load_images("photos/spring")
        herons = images.where(label == "heron" for label in images.labels)
        print(len(herons), herons.class_names)
        ```
    """

    readers: Sequence[Reader] = ()
    labels: Sequence[str] = ()
    class_names: Sequence[str] = ()
    name: str | None = None
    decoding: Decoding = USUAL  # by which the checksums and the perceptual hashes were made

    def __len__(self) -> int:
        return len(self.readers)

    @property
    def sources(self) -> Sequence[ImageSource]:
        """All that the data listed, with the images that were left out since."""
        return self.readers[0].sources if self.readers else ()

    @cached_property
    def rows(self) -> list[int]:
        """Each image's place in the data that listed it."""
        return [reader.row for reader in self.readers]

    @cached_property
    def hashes(self) -> list[int]:
        return [reader.hash for reader in self.readers]

    @cached_property
    def checksums(self) -> list[int]:
        return [reader.checked[self.decoding].checksum for reader in self.readers]

    @cached_property
    def perceptual_hashes(self) -> list[bytes]:
        return [reader.checked[self.decoding].perceptual_hash for reader in self.readers]

    @cached_property
    def digest(self) -> str:
        return self._digest(self.checksums)

    @cached_property
    def digest_of_format_1(self) -> str:
        """`digest`, from full-size pixels. Unless they were checked for a model of that format, they are decoded."""
        if self.decoding == FULL_SIZE:
            return self.digest
        checksums = in_threads(lambda reader: pixel_checksum(reader.picture(FULL_SIZE)), self.readers)
        return self._digest(progress_bar(checksums, "comparing images", len(self)))

    def image(self, index: int) -> ImageSource:
        return self.readers[index].sources[self.rows[index]]

    def frames(self, index: int) -> Frames:
        """The image, decoded as it was for the check."""
        return self.readers[index].picture(self.decoding)

    def squares(
        self,
        index: int,
        preprocessing: Preprocessing,
        augmentation: Augmentation = "none",
        rng: random.Random | None = None,
    ) -> np.ndarray:
        """`preprocessing.frames` of the image, as uint8 [frames, size, size, 3]."""
        return self.readers[index].squares(preprocessing, augmentation, rng)

    def checked_for(self, preprocessing: Preprocessing) -> Self:
        """With the checksums of the pixels that this model sees. If it decodes otherwise, they are decoded again."""
        if (decoding := preprocessing.decoding()) == self.decoding:
            return self
        return replace(self, readers=check_all(self.readers, decoding, preprocessing), decoding=decoding)

    def where(self, keep: Iterable[bool]) -> Self:
        """The images for which `keep` is true."""
        keep = list(keep)
        labels = list(compress(self.labels, keep))
        present = set(labels)
        class_names = [name for name in self.class_names if name in present]
        return replace(self, readers=list(compress(self.readers, keep)), labels=labels, class_names=class_names)

    def with_classes(self, new_names: Mapping[str, str]) -> Self:
        """The images of the given classes alone, with those classes renamed and in that order."""
        part = self.where(label in new_names for label in self.labels)
        present = set(part.class_names)
        class_names = [new for old, new in new_names.items() if old in present]
        return replace(part, labels=[new_names[label] for label in part.labels], class_names=class_names)

    @classmethod
    def joined(cls, parts: Sequence["LabelledImages"]) -> Self:
        """The images of `parts` that were decoded alike."""
        readers = [reader for part in parts for reader in part.readers]
        labels = [label for part in parts for label in part.labels]
        class_names = list(dict.fromkeys(name for part in parts for name in part.class_names))
        return cls(readers, labels, class_names, decoding=parts[0].decoding if parts else USUAL)

    def _digest(self, checksums: Iterable[int]) -> str:
        crcs = [checksum % 2**32 for checksum in checksums]
        return hashlib.sha256(repr((crcs, list(self.labels))).encode()).hexdigest()


def file_of(images: LabelledImages, index: int) -> str:
    """The image's file, or its place in the data if it has none."""
    return name_of(images.image(index)) or f"image {images.rows[index]}"
