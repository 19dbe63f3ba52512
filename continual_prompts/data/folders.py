"""Images in folders."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from .frames import SUFFIXES

logger = logging.getLogger(__name__)

_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_SPLIT = re.compile(
    r"(train(ing)?|test(ing)?|val(id(ation)?)?|eval|dev)([ _-]?(set|data|images)|\d{4})?", re.IGNORECASE
)


def find_images(folder: Path) -> list[str]:
    """The images and clips at any depth of `folder`, in the order of their paths."""
    files = [(str(path), _is_image(path)) for path in _files(folder)]
    if others := [file for file, is_image in files if not is_image]:
        logger.warning(
            "Ignoring %d file(s) without an image's or a clip's extension, such as %s.", len(others), others[0]
        )
    return [file for file, is_image in files if is_image]


def read_class_folders(root: Path) -> tuple[list[str], list[str]]:
    """The images under `root`, and for each the name of its top folder."""
    entries = _entries(root)
    folders = [path for path in entries if path.is_dir()]
    _refuse_splits(root, [folder for folder in folders if any(map(_is_image, _files(folder)))])
    if loose := [path for path in entries if _is_image(path) and not path.is_dir()]:
        raise ValueError(f"{loose[0]} has no class: {root} must hold a folder per class, with the images inside.")
    images = []
    labels = []
    for folder in folders:
        if not (found := find_images(folder)):
            logger.warning("Ignoring %s, which holds no images.", folder)
        images += found
        labels += [folder.name] * len(found)
    return images, labels


def _refuse_splits(root: Path, folders: list[Path]) -> None:
    splits = [folder for folder in folders if _SPLIT.fullmatch(folder.name)]
    nested = [split for split in splits if any(path.is_dir() for path in _entries(split))]
    # One folder called "train" among others is a class, whatever it holds.
    if (nested and len(splits) > 1) or (splits == folders and (nested or len(splits) > 1)):
        names = " and ".join(f"{split.name}/" for split in splits)
        raise ValueError(f"{root} holds splits ({names}), not classes. Pass one of them, such as {splits[-1]}.")


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in _CLUTTER
    )


def _files(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    parents = (*parents, folder.resolve())
    for path in _entries(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in parents:  # a link may lead back up
            yield from _files(path, parents)


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES
