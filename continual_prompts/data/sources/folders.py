"""Images in folders, and the clutter among them."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ..images.inputs import ImageSource, is_one_image
from ..images.pictures import SUFFIXES

logger = logging.getLogger(__name__)

Images = Sequence[ImageSource] | str | os.PathLike[str]  # a list, or a folder

_UNSEEN = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}  # like hidden files, not worth a word
_SYSTEM_FOLDERS = {
    *("#recycle", "@recycle", "$recycle.bin", "network trash folder", "#snapshot", "@recently-snapshot"),
    *("@__thumb", "system volume information", "lost+found", "found.000"),
}
NOT_AN_IMAGE = "no image's or clip's extension"


class Walk:
    """Goes through folders in the order of their paths, and notes what it leaves out."""

    def __init__(self, why_left_out: Callable[[Path], str | None] = lambda _: None) -> None:
        self.why_left_out = why_left_out  # is asked about each folder
        self.left_out: dict[Path, str] = {}  # with the reason

    def entries(self, folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
        """The files and folders in `folder`. The walk came to it through the folders `above`."""
        kept = []
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or path.name.lower() in _UNSEEN:
                continue
            if reason := _why_clutter(path, (*above, folder)) or (path.is_dir() and self.why_left_out(path)):
                self.left_out[path] = reason
            else:
                kept.append(path)
        return kept

    def files(self, folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
        for path in self.entries(folder, above):
            if path.is_dir():
                yield from self.files(path, (*above, folder))
            else:
                yield path

    def images(self, folder: Path) -> list[str]:
        files = list(self.files(folder))
        self.left_out |= {path: NOT_AN_IMAGE for path in files if not is_image(path)}
        return [str(path) for path in files if is_image(path)]

    def warn(self) -> None:
        if others := [path for path, reason in self.left_out.items() if reason == NOT_AN_IMAGE]:
            logger.warning("Ignoring %d file(s) with %s, such as %s.", len(others), NOT_AN_IMAGE, others[0])
        for path, reason in self.left_out.items():
            if reason != NOT_AN_IMAGE:
                logger.warning("Ignoring %s: %s.", path, reason)


def listed_images(images: Any) -> list[ImageSource]:
    """From what `predict` is given."""
    if folder_of(images):
        return sources_in([images])
    if is_one_image(images):
        raise TypeError("Pass a list of images, even for one: [image].")
    return list(images)


def sources_in(items: Iterable[Any]) -> list[ImageSource]:
    """From images, pairs of an image and its label, and folders, whose images come in the order of their paths."""
    sources: list[ImageSource] = []
    for item in items:
        image = item[0] if type(item) is tuple else item
        walk = Walk()
        found = walk.images(folder) if (folder := folder_of(image)) else [image]
        walk.warn()
        if not found:
            raise ValueError(f"{folder} holds no images.")
        sources += found
    return sources


def folder_of(item: Any) -> Path | None:
    """The folder that `item` names, if any."""
    path = Path(item).expanduser() if isinstance(item, str | os.PathLike) and item != "" else None
    return path if path and os.path.isdir(path) else None  # noqa: PTH112, since is_dir raises on long base64 text


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _why_clutter(path: Path, above: tuple[Path, ...]) -> str | None:
    if not path.is_dir():  # a broken link stays, to be named as an unreadable image
        return "a pipe or a device, not a file" if not path.is_file() and path.exists() else None
    if path.name.lower() in _SYSTEM_FOLDERS or path.name == "RECYCLER":
        return "a recycle bin or a system's folder"
    if path.is_symlink() and any(folder.resolve().is_relative_to(path.resolve()) for folder in above):
        return "a link back to a folder that holds it"
    return None
