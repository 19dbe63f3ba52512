"""Every kind of labelled data, listed in one form. No image is opened yet."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import frames, lists
from .columns import Columns
from .folders import read_class_folders
from .images import ImageSource
from .names import clean_name
from .pairs import read_pairs

TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("test", "validation", "valid", "val")


class Listing(NamedTuple):
    """What some data holds, and how that was understood."""

    sources: Sequence[ImageSource]
    labels: Sequence[str]  # one for each of `sources`, as the data spells it
    class_order: Sequence[str] = ()  # where the data gives one
    name: str | None = None  # of the file, folder or Hub data set, with no folders above it
    layout: str = ""  # in words, with the columns and the split that were read
    left_out: Sequence[str] = ()  # each file or folder that was not used, and why


def list_images(
    data: Any,
    splits: str | Sequence[str] = TRAINING_SPLITS,
    image_column: str | None = None,
    label_column: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
) -> Listing:
    """The arguments are those of `load_images`."""
    splits = [splits] if isinstance(splits, str) else splits
    listing = Listing(*_read(data, Columns(image_column, label_column), splits))
    if not listing.labels:
        raise ValueError(f"{data if isinstance(data, str | os.PathLike) else 'The data set'} holds no labelled images.")
    if isinstance(data, str | os.PathLike):
        return listing._replace(name=os.fspath(data) if _is_hub_name(data) else Path(data).resolve().name)
    return listing


def read_column(data: Any, column: str, split: Sequence[str], image_column: str | None) -> list[str]:
    """A further column of a list or a data set, such as a year: its value for each of the `sources`."""
    if isinstance(data, str | os.PathLike) and Path(data).is_dir():
        raise ValueError(f"{data} is a folder per class, which has no column {column!r}. Use a list or a data set.")
    return [clean_name(value) for value in _read(data, Columns(image_column, column), split)[1]]


def _read(data: Any, columns: Columns, splits: Sequence[str]) -> tuple[Sequence[ImageSource], list[str], list[str]]:
    if isinstance(data, list | tuple):
        return read_pairs(data)
    root = Path()
    if isinstance(data, str | os.PathLike) and not _is_hub_name(data):
        data = Path(data).expanduser()
        root = data.parent
        if not data.exists():
            raise FileNotFoundError(f"There is no file or folder {data}.")
        if data.is_dir():
            return *read_class_folders(data), []
        if data.suffix.lower() in lists.SUFFIXES:
            return *lists.read_list(data, columns), []
        if data.suffix.lower() != ".parquet":
            raise ValueError(f"{data} is not a folder per class, nor a .csv, .tsv, .jsonl or .parquet file.")
    from .tables import open_dataset, read_dataset  # importing datasets takes a second, which folders need not pay

    return read_dataset(open_dataset(data, splits), columns, root)


def _is_hub_name(data: str | os.PathLike[str]) -> bool:
    """Whether `data` reads "owner/name" and cannot be a mistyped path."""
    return (
        isinstance(data, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) is not None
        and not Path(data).parent.exists()
        and not data.lower().endswith((*lists.SUFFIXES, *frames.SUFFIXES, ".parquet"))
    )
