"""Images whose labels, if they have any, do not matter. Each keeps its place in the input."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..images.inputs import ImageSource, is_one_image, name_of
from .folders import folder_of, is_image, sources_in
from .layouts import Contents, shards_in
from .listing import open_data
from .lists import open_file_list
from .pairs import image_of
from .selection import Folder, Selection
from .splits import ALL_ROWS
from .tables import Columns, Table

logger = logging.getLogger(__name__)

_SPLITS = ("unlabeled", "unlabelled", "train", "test", "validation")  # of a data set: the first that it has


class LazyImages(Sequence[ImageSource]):
    """Fetches one image at a time, so that a data set's images stay on disk."""

    def __init__(self, count: int, fetch: Callable[[int], ImageSource]) -> None:
        self._rows = range(count)
        self._fetch = fetch

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._fetch(self._rows[index])


def list_unlabelled(
    data: Any, split: str | None = None, image_column: str | None = None, image_folder: Folder | None = None
) -> Sequence[ImageSource]:
    """From whatever `predict` takes, a list file or a data set. By default, all of a list's rows."""
    if isinstance(data, Selection | LazyImages):
        return data
    if isinstance(data, torch.utils.data.Dataset) and hasattr(data, "__len__"):
        return LazyImages(len(data), lambda row: image_of(data[row], row))
    columns = Columns(image_column, None)
    if isinstance(data, str | os.PathLike):
        if _holds_only_images(data):
            if split:
                raise ValueError(f"All the images under {data} are surveyed. In place of a split, give its folder.")
            return sources_in([data])
        table = open_file_list(Path(data).expanduser(), columns) or open_data(data, columns, split or _SPLITS)
    elif is_one_image(data):
        raise TypeError("Pass a list of images, even for one: [image].")
    else:
        table = open_data(data, columns, split or _SPLITS)
    if isinstance(table, Table):
        if table.split and not split:
            logger.warning("Reading only the split %r of %s.", table.split, table.name)
        return Selection(table, columns, split or ALL_ROWS, image_folder, keeps_repeats=True)
    if isinstance(table, Mapping) or not isinstance(table, Iterable):
        raise TypeError(f"Images are a list, a folder, a list file or a data set, not {type(data).__name__}.")
    return sources_in(table)


def files_of(images: Sequence[ImageSource]) -> list[str]:
    """Each image's file, or its place if it has none. No image of a list is fetched for it."""
    names = images.files() if isinstance(images, Selection) else map(name_of, images)
    return [name or f"image {position}" for position, name in enumerate(names)]


def _holds_only_images(path: str | os.PathLike[str]) -> bool:
    if folder := folder_of(path):
        contents = Contents.of(folder)
        return not (shards_in(contents) or contents.is_saved)
    return is_image(Path(path))
