"""Labelled images, and parts and unions of them."""

import hashlib
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from .frames import Frames, load_frames
from .hashes import content_hash
from .images import ImageSource, UnreadableImageError


@dataclass(frozen=True, repr=False)
class LabelledImages:
    """Images that are known to be readable, with their classes. Only references are held, never pixels."""

    sources: Sequence[ImageSource]
    rows: Sequence[int]  # the sources in use
    labels: Sequence[str]  # one for each of `rows`, as are the checksums of the pixels
    checksums: Sequence[int]
    hashes: Sequence[int]  # of each one's content, as it was when it was checked
    class_names: Sequence[str]
    name: str | None = None  # of the file, folder or Hub data set, with no folders above it

    def __len__(self) -> int:
        return len(self.rows)

    def image(self, index: int) -> ImageSource:
        return self.sources[self.rows[index]]

    def frames(self, index: int, rng: random.Random | None = None) -> Frames:
        """The image, decoded. `rng` is for training, which draws a clip's frames at random."""
        source = self.image(index)
        frames = load_frames(source, rng)
        if isinstance(source, str | os.PathLike) and content_hash(source, frames) != self.hashes[index]:
            raise UnreadableImageError(f"{os.fspath(source)} has changed since it was first read. Start again.")
        return frames

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr((self.checksums, self.labels)).encode()).hexdigest()

    def where(self, keep: Iterable[bool]) -> Self:
        kept = [index for index, wanted in enumerate(keep) if wanted]
        columns: dict[str, Any] = {
            name: [getattr(self, name)[index] for index in kept] for name in ("rows", "labels", "checksums", "hashes")
        }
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
        labels = [label for part in parts for label in part.labels]
        checksums = [checksum for part in parts for checksum in part.checksums]
        hashes = [one for part in parts for one in part.hashes]
        class_names = list(dict.fromkeys(name for part in parts for name in part.class_names))
        return cls(_Chain(parts), range(len(labels)), labels, checksums, hashes, class_names)


class _Chain(Sequence[ImageSource]):
    def __init__(self, parts: Sequence[LabelledImages]) -> None:
        self.places = [(part, index) for part in parts for index in range(len(part))]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        part, place = self.places[index]
        return part.image(place)
