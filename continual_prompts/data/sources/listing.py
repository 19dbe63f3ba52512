"""Every kind of labelled data, listed in one form. No image is opened yet."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.settings import refuse_unknown
from ..images import pictures
from ..images.inputs import ImageSource
from ..names import tidy
from . import lists
from .class_folders import chosen_level, read_class_folders
from .labels import read_labels
from .layouts import Contents, Place, find_data, shards_in
from .lists import ARCHIVE_SUFFIXES, is_sample_submission, open_label_files, open_list
from .pairs import read_pairs
from .selection import ADDRESS, Folder, Selection
from .splits import ALL_ROWS, TRAINING_SPLITS, Splits, matching_splits, split_kind
from .tables import Columns, Table, cell_text, columns_called, find_split_column

logger = logging.getLogger(__name__)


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
    splits: Splits = TRAINING_SPLITS,
    image_column: str | None = None,
    label_column: str | None = None,
    image_folder: Folder | None = None,
) -> Listing:
    """The arguments are those of `load_images`."""
    columns = Columns(image_column, label_column)
    opened = open_data(data, columns, splits)
    if isinstance(opened, Table):
        listing = _list_table(Selection(opened, columns, splits, image_folder), columns, splits)
    elif isinstance(opened, Place):
        listing = _list_class_folders(opened, columns, splits)
    else:
        listing = Listing(*read_pairs(opened), layout="pairs of an image and a label")
    if not listing.labels:
        raise ValueError(f"{data if isinstance(data, str | os.PathLike) else 'The data set'} holds no labelled images.")
    if isinstance(data, str | os.PathLike):
        return listing._replace(name=os.fspath(data) if _is_hub_name(data) else Path(data).resolve().name)
    return listing


def read_column(
    data: Any,
    column: str,
    split: Splits,
    image_column: str | None,
    image_folder: Folder | None = None,
    label_column: str | None = None,
) -> list[str]:
    """A further column of a list or a data set, such as a year: its value for each of the `sources`.

    An empty cell gives "". Of the rows that name one file, the first counts.
    """
    table = open_data(data, Columns(image_column, column), split)
    if not isinstance(table, Table):
        raise ValueError(f"A folder per class has no column {column!r}, nor have pairs. Use a list or a data set.")
    name = next(iter(columns_called(column, table.header)), column)
    refuse_unknown("column", [name], table.header)
    cells = table.cells(name)
    selection = Selection(table, Columns(image_column, label_column), split, image_folder)
    return [tidy(cell_text(cells[row])) for row in selection.rows]


def splits_within(path: Path, columns: Columns) -> list[str]:
    """The splits that a list's column or a folder's Parquet files name."""
    if path.is_dir():
        return list(shards_in(Contents.of(path)))
    column = find_split_column(open_list(path, columns), label_column=columns.label)
    return column.splits if column else []


def open_data(data: Any, columns: Columns, splits: Splits) -> Any:
    """A `Table`, the `Place` of a folder per class, or else pairs."""
    if isinstance(data, list | tuple | zip):
        return list(data)
    if isinstance(data, str | os.PathLike) and not _is_hub_name(data):
        return _open_path(data, columns, splits)
    from . import data_sets

    return data_sets.open_hub(data, splits) if isinstance(data, str) else data_sets.open_object(data, splits)


def _open_path(data: str | os.PathLike[str], columns: Columns, splits: Splits) -> Table | Place:
    if ADDRESS.match(os.fspath(data)):
        raise FileNotFoundError(
            f"{data} is an address. Download the data first, or give a Hub data set by its name, as owner/name."
        )
    path = Path(data).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    place = find_data(path, splits, bool(chosen_level(columns))) if path.is_dir() else Place(path)
    if not place.path.is_dir():
        table = open_list(place.path, columns)
    elif (shards := shards_in(contents := Contents.of(place.path))) or contents.is_saved:
        from .data_sets import open_saved, open_shards

        table = open_saved(place.path, splits) if contents.is_saved else open_shards(place.path, shards, splits)
    elif contents.has_label_files:
        table = open_label_files(place.path, contents.images)
    else:
        return place
    if place.split and not table.split and find_split_column(table) is None:
        table.split = place.split
    return table


def _list_class_folders(place: Place, columns: Columns, splits: Splits) -> Listing:
    wanted = ALL_ROWS if place.split else splits
    labels, split, left_out = read_class_folders(place.path, wanted, chosen_level(columns))
    if not (split := split or place.split):
        _warn_of_unmet_wish(str(place.path), None, splits)
    layout = f"a folder per class, in the split {split!r}" if split else "a folder per class"
    return Listing(list(labels), list(labels.values()), layout=layout, left_out=left_out)


def _list_table(selection: Selection, columns: Columns, splits: Splits) -> Listing:
    table = selection.table
    if is_sample_submission(Path(table.name)) and columns.label is None:
        raise ValueError(
            f"{table.name} is named like a contest's sample submission, whose labels are placeholders. "
            "If they are real, name their column with label_column (--label-column)."
        )
    labels, class_order, origin = read_labels(selection, columns)
    layout = f"{table.kind}, with images in the column {selection.image_column!r} and labels in {origin}"
    left_out = [f"{table.place(row)}: it repeats an earlier row's file" for row in selection.repeats]
    if selection.split:
        layout += f", of the split {selection.split!r}"
    _warn_of_unmet_wish(table.name, selection.split, splits)
    left_out += _other_splits(selection, splits)
    return Listing(selection, labels, class_order, layout=layout, left_out=left_out)


def _other_splits(selection: Selection, splits: Splits) -> list[str]:
    """The rows that a split column leaves out. They get a warning unless the user plainly meant that."""
    if selection.split_column is None or selection.table.split or not selection.split:
        return []
    counts = Counter(value for value in selection.split_column.values if value != selection.split)
    lines = [f"{count} row(s) of {selection.table.name}: in the split {value!r}" for value, count in counts.items()]
    if splits == TRAINING_SPLITS and (odd := get_close_matches("train", counts, cutoff=0.8) or counts.keys() & {""}):
        raise ValueError(
            f"{selection.table.place(selection.split_column.values.index(min(odd)))} has the split {min(odd)!r}. "
            "Write 'train' there if that is meant, or give split (--split) train to leave such rows out."
        )
    may_be_mistyped = any(split_kind(value) in (None, split_kind(selection.split)) for value in counts)
    if may_be_mistyped or (lines and not isinstance(splits, str)):
        logger.warning("Reading only the split %r. Ignoring %s.", selection.split, "; ".join(lines[:5]))
    return lines


def _warn_of_unmet_wish(name: str, split: str | None, wish: Splits) -> None:
    """Data of a single split, or of none, is read whole."""
    if not isinstance(wish, str):
        if split and not matching_splits(wish, [split]):
            logger.warning("Reading %s in place of a split %r, since the data has only %r.", name, wish[0], split)
    elif not split and wish != ALL_ROWS and split_kind(Path(name).name) != (split_kind(wish) or wish):
        logger.warning("Reading all of %s, which has no splits, although the split %r was asked for.", name, wish)


def _is_hub_name(data: str | os.PathLike[str]) -> bool:
    """Whether `data` reads "owner/name" and cannot be a mistyped path."""
    return (
        isinstance(data, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) is not None
        and not Path(data).parent.exists()
        and not data.lower().endswith((*lists.SUFFIXES, *pictures.SUFFIXES, *ARCHIVE_SUFFIXES))
    )
