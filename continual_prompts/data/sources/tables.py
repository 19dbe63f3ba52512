"""A table of any origin, and which of its columns hold the images, the labels and the splits."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ..names import NoLabelsError
from .splits import Splits, is_split_name, split_kind, usual_spelling

CLIP_COLUMNS = ("video", "clip")
_USUAL_NAMES = {
    "image": ("image", "img", "file", "filename", "path", "filepath", "imagepath", "imagefile", *CLIP_COLUMNS),
    "label": ("label", "labels", "finelabel", "class", "classname", "category", "target"),
}
# Of contests and labelling tools. They count only where no usual name is there, and the first of them wins.
_RARER_NAMES = {
    "image": (
        *("filepaths", "filenames", "imgpath", "imagefilename", "imagename", "imgname"),
        *("imageurl", "imageid", "imgid", "idcode", "id", "url"),
    ),
    "label": ("choice", "cls"),
}
_SPLIT_COLUMNS = ("split", "splits", "datasplit")
_VAGUE_SPLIT_COLUMNS = ("set", "subset", "dataset", "partition", "usage")  # which may mean something else
_TRUTHS = dict.fromkeys(("", "0", "false", "no"), False) | dict.fromkeys(("1", "true", "yes"), True)


@dataclass
class Table:
    """Named columns, with a row for each image."""

    name: str  # for messages
    kind: str  # in words, such as "a Hub data set"
    header: Sequence[str]
    folder: Path  # where its paths start
    rows: Sequence[Any]
    places: Sequence[str] = ()  # where a user finds each row, if not by its number
    typed: Mapping[str, list[str]] = field(default_factory=dict)  # the columns made for an "image", "clip" or "label"
    split: str | None = None  # if the whole table is one split of several
    is_list = True  # whose rows name files, so that a repeated row is the same image

    def place(self, row: int) -> str:
        return self.places[row] if self.places else f"Row {row} of {self.name}"

    def cells(self, column: str) -> Sequence[Any]:
        index = self.header.index(column)
        return [row[index] for row in self.rows]

    def image_cells(self, column: str) -> Sequence[Any]:
        return self.cells(column)

    def scalar_columns(self) -> Sequence[str]:
        """Those that may be looked through, since they hold nothing that needs decoding."""
        return self.header

    def class_names(self, column: str) -> list[str]:
        """The classes that the column declares, in their order."""
        return []


class Columns(NamedTuple):
    """The user's choice. A column that is left out is found by its name."""

    image: str | None = None
    label: str | None = None

    def matches(self, role: str, header: Sequence[str]) -> list[str]:
        """The names in `header` that are the chosen "image" or "label" column, or else usual for it."""
        chosen = getattr(self, role)
        if chosen is not None:
            return columns_called(chosen, header)
        return [name for name in header if plain(name) in _USUAL_NAMES[role]]

    def candidates(self, role: str, header: Sequence[str], typed: Sequence[str] = ()) -> list[str]:
        """The likeliest columns for `role`. `typed` lists those whose data type already suits it."""
        found = self.matches(role, header)
        if getattr(self, role) is not None:
            return found
        if both := [name for name in found if name in typed]:
            return both
        if typed and (role == "image" or not found):  # a column of decoded images beats one of file names
            return list(typed)
        rarer = (columns_called(name, header) for name in _RARER_NAMES[role])
        return found or next(filter(None, rarer), [])

    def pick(self, role: str, table: Table) -> str:
        """The one column for `role`."""
        found = self.candidates(role, table.header, table.typed.get(role, ()))
        if len(found) != 1:
            raise (NoLabelsError if role == "label" and not (found or self.label) else ValueError)(
                f"Cannot tell which column of {table.name} holds the {role}s: it has {list(table.header)!r:.600}. "
                f"Name one with {role}_column (--{role}-column)."
            )
        return found[0]


class SplitColumn(NamedTuple):
    name: str
    values: list[str]  # of each row, in one spelling

    @property
    def splits(self) -> list[str]:
        return [value for value in dict.fromkeys(self.values) if value]


def find_split_column(table: Table, splits: Splits = (), label_column: str | None = None) -> SplitColumn | None:
    """The column that is named like one, whose values are splits, and which was not chosen for the labels."""
    labels = columns_called(label_column, table.header) if label_column else []
    found = []
    for name in table.scalar_columns():
        if plain(name) in (*_SPLIT_COLUMNS, *_VAGUE_SPLIT_COLUMNS) and name not in labels:
            texts = [cell_text(cell) for cell in table.cells(name)]
            column = SplitColumn(name, [usual_spelling(text) for text in texts])
            kinds = {split_kind(text) for text in {*texts, *column.splits}} - {None}
            names_splits = len(kinds) >= (1 if plain(name) in _SPLIT_COLUMNS else 2)
            is_asked_for = isinstance(splits, str) and usual_spelling(splits) in column.splits
            if is_asked_for or names_splits:
                found.append(column)
    return min(found, key=lambda column: plain(column.name) not in _SPLIT_COLUMNS) if found else _flags(table, labels)


def _flags(table: Table, labels: Sequence[str]) -> SplitColumn | None:
    """Splits as true-or-false columns, such as fastai's is_valid."""
    words = {name: plain(name)[2:] for name in table.scalar_columns() if plain(name)[:2] == "is" and name not in labels}
    kinds = {name: split_kind(name) or split_kind(word) for name, word in words.items() if is_split_name(word)}
    values = ["test" if "train" in kinds.values() else "train"] * len(table.rows)
    for name, kind in kinds.items():
        for row, cell in enumerate(table.cells(name)):
            if (is_true := cell_truth(cell)) is None:
                raise ValueError(f"{table.place(row)} needs true or false for the split {name!r}, not {cell!r:.60}.")
            if is_true and kind:
                values[row] = kind
    return SplitColumn(next(iter(kinds)), values) if kinds else None


def cell_text(cell: Any) -> str:
    """Empty for a missing value. Tables that passed through pandas hold whole numbers as 3.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    is_missing = cell is None or (not isinstance(cell, str) and str(cell) in ("nan", "<NA>", "NaT"))
    return "" if is_missing else str(cell).strip()


def cell_truth(cell: Any) -> bool | None:
    """None for anything but 0 and 1, or a word for them. An empty cell is false."""
    return _TRUTHS.get(re.sub(r"\.0+$", "", cell_text(cell).casefold()))


def columns_called(wanted: str, header: Sequence[str]) -> list[str]:
    exact = [name for name in header if name == wanted]
    return exact or [name for name in header if plain(name) == plain(wanted)]


@lru_cache(1024)  # a JSON list repeats its columns' names in every row
def plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
