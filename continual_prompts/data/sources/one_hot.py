"""Labels as a column of 0 and 1 for each class, as Roboflow and some contests write them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .cells import cell_text, cell_truth
from .columns import Columns
from .lists import ROBOFLOW_LIST
from .rows import Table

_NO_CLASS = "Unlabeled"  # Roboflow's column for images without one
_WAY_OUT = "If one column holds the labels, name it with label_column (--label-column)."


def is_roboflows(table: Table, rows: Sequence[int]) -> bool:
    """In Roboflow's list each column after the first is a class, whatever it is called."""
    classes = table.header[1:]
    is_plain_list = len(classes) == 1 and bool(Columns().matches("label", classes))
    if Path(table.name).name != ROBOFLOW_LIST or is_plain_list or len(set(table.header)) < len(table.header):
        return False
    return all(_holds_marks(table.cells(name), rows) for name in classes)


def are_one_hot(table: Table, columns: Sequence[str], rows: Sequence[int]) -> bool:
    """Whether `columns` are a class each. They are not if only some are, since another may hold the labels."""
    if len(set(columns)) < len(columns):
        return False
    classes = [name for name in columns if _holds_marks(table.cells(name), rows)]
    if 1 < len(classes) < len(columns):
        others = [name for name in columns if name not in classes]
        raise ValueError(
            f"Cannot tell which column of {table.name} holds the labels. If it is one of {others!r:.200}, name it with "
            f"label_column (--label-column). If instead {classes!r:.200} are a class each, "
            "pass a copy with only those columns and the images."
        )
    return len(classes) > 1


def one_hot_labels(table: Table, columns: Sequence[str], rows: Sequence[int]) -> dict[int, str]:
    """Each row's class. An empty cell counts as 0."""
    cells = {name: table.cells(name) for name in columns if name != _NO_CLASS}
    labels = {}
    for row in rows:
        marks = {name: cell_truth(column[row]) for name, column in cells.items()}
        if odd := [name for name, mark in marks.items() if mark is None]:
            raise ValueError(f"{table.place(row)} needs 0 or 1 for {odd[0]!r}, and has {cells[odd[0]][row]!r:.60}.")
        marked = [name for name, mark in marks.items() if mark]
        if len(marked) != 1:
            problem = f"several labels, {marked!r:.80}" if marked else "no label"
            raise ValueError(
                f"{table.place(row)} has {problem}, and an image has one class. "
                f"Mark one class with 1, or take the row out. {_WAY_OUT}"
            )
        labels[row] = marked[0]
    return labels


def _holds_marks(cells: Sequence[Any], rows: Sequence[int]) -> bool:
    """Mostly, so that a mistyped cell gets named."""
    marks = [cell_truth(cells[row]) for row in rows if cell_text(cells[row])]
    return 2 * marks.count(None) < len(marks)
