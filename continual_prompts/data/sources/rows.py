"""A table of any origin, and which of its rows and images are asked for."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .cells import ImageCells, Locator, cell_text, cell_truth, is_file, spread
from .columns import Columns, columns_called, plain
from .splits import ALL_ROWS, Splits, choose_split, is_split_name, preferences, split_kind, usual_spelling

_SPLIT_COLUMNS = ("split", "splits", "datasplit")
_VAGUE_SPLIT_COLUMNS = ("set", "subset", "dataset", "partition", "usage")  # which may mean something else
_FOLDER_COLUMNS = ("relativepath", "folder", "subfolder", "directory", "dir")


class Table(ABC):
    """Named columns, with a row for each image."""

    name: str  # for messages
    kind: str  # in words, such as "a Hub data set"
    header: Sequence[str]
    folder: Path  # where its paths start
    split: str | None = None  # if the whole table is one split of several
    is_list = False  # whose rows name files, so that a repeated row is the same image

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def cells(self, column: str) -> Sequence[Any]: ...

    def place(self, row: int) -> str:
        """Where a user finds the row."""
        return f"Row {row} of {self.name}"

    def image_cells(self, column: str, rows: Sequence[int], locator: Locator) -> ImageCells:
        return ImageCells(self.cells(column), rows, locator, self.place)

    def scalar_columns(self) -> Sequence[str]:
        """Those that may be looked through, since they hold nothing that needs decoding."""
        return self.header

    def typed(self, role: str) -> list[str]:
        """The columns whose data type suits the "image" or the "label"."""
        return []

    def class_names(self, column: str) -> list[str]:
        """The classes that the column declares, in their order."""
        return []


@dataclass
class ListTable(Table):
    """Rows that are held in memory."""

    name: str
    kind: str
    header: Sequence[str]
    folder: Path
    rows: Sequence[Sequence[Any]]
    places: Sequence[str]
    roles: Mapping[str, list[str]] = field(default_factory=dict)  # the columns that the format gives to each role
    is_list = True

    def __len__(self) -> int:
        return len(self.rows)

    def cells(self, column: str) -> list[Any]:
        index = self.header.index(column)
        return [row[index] for row in self.rows]

    def place(self, row: int) -> str:
        return self.places[row]

    def typed(self, role: str) -> list[str]:
        return self.roles.get(role, [])


class SplitColumn(NamedTuple):
    name: str
    values: list[str]  # of each row, in one spelling

    @property
    def splits(self) -> list[str]:
        return [value for value in dict.fromkeys(self.values) if value]


class Selection(NamedTuple):
    """The part of a table that is read. It holds no labels, so that any column can be read along it."""

    table: Table
    image_column: str
    images: ImageCells
    repeats: dict[int, int]  # for each row that names an image again, the row that named it first
    split_column: SplitColumn | None
    split: str | None

    @property
    def rows(self) -> Sequence[int]:
        return self.images.rows


def select(table: Table, columns: Columns, splits: Splits, image_folder: Path | None) -> Selection:
    image_column = columns.pick("image", table.header, table.name, table.typed("image"))
    split_column = find_split_column(table, splits, columns.label)
    split, rows = _rows_of_split(table, split_column, splits)
    locator = Locator(image_folder or table.folder, looks_below=image_folder is not None)
    images = table.image_cells(image_column, rows, locator)
    if table.is_list:
        images.cells = _with_folders(table, images)
    images.refuse_if_none_is_there(table.name)
    repeats = _repeats(images) if table.is_list else {}
    images.rows = [row for row in rows if row not in repeats]
    return Selection(table, image_column, images, repeats, split_column, split)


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
    values = ["test" if "train" in kinds.values() else "train"] * len(table)
    for name, kind in kinds.items():
        for row, cell in enumerate(table.cells(name)):
            if (is_true := cell_truth(cell)) is None:
                raise ValueError(f"{table.place(row)} needs true or false for the split {name!r}, not {cell!r:.60}.")
            if is_true and kind:
                values[row] = kind
    return SplitColumn(next(iter(kinds)), values) if kinds else None


def _rows_of_split(table: Table, column: SplitColumn | None, splits: Splits) -> tuple[str | None, Sequence[int]]:
    if table.split or column is None:
        return table.split, range(len(table))
    if ALL_ROWS in preferences(splits):
        return None, range(len(table))
    if len(set(column.values)) == 1 and not isinstance(splits, str):
        return column.values[0], range(len(table))
    where = f"the column {column.name!r} of {table.name}"
    split = choose_split([*map(usual_spelling, preferences(splits))], column.splits, where)
    return split, [row for row, value in enumerate(column.values) if value == split]


def _with_folders(table: Table, images: ImageCells) -> Sequence[Any]:
    """The files, each behind its folder if another column holds that, as more of them are then found."""
    files = images.cells
    sample = [row for row in spread(images.rows, 20) if isinstance(files[row], str)]

    def joined(folders: Sequence[Any], row: int) -> str:
        return posixpath.join(cell_text(folders[row]), cell_text(files[row])).replace("\\", "/")

    def found(folders: Sequence[Any]) -> int:
        return sum(is_file(images.locator.folder / joined(folders, row)) for row in sample)

    likeliest = sorted(table.header, key=lambda name: plain(name) not in _FOLDER_COLUMNS)
    column = max(likeliest, key=lambda name: found(table.cells(name)))
    folders = table.cells(column)
    wins_a_tie = plain(column) in _FOLDER_COLUMNS
    if not found(folders) or found(folders) + wins_a_tie <= found([""] * len(files)):
        return files
    return [joined(folders, row) if cell_text(files[row]) else "" for row in range(len(files))]


def _repeats(images: ImageCells) -> dict[int, int]:
    first_of_file: dict[str, int] = {}
    repeats = {}
    for row in images.rows:
        if isinstance(cell := images.cells[row], str | int | float | None):
            if not (file := cell_text(cell)):
                raise ValueError(f"{images.place(row)} names no file.")
            if (first := first_of_file.setdefault(images.locator.locate(file), row)) != row:
                repeats[row] = first
    return repeats
