"""A table's labels: from one column, or from a column of 0 and 1 for each class."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..names import NoLabelsError, means_unlabelled
from .lists import ROBOFLOW_LIST, class_list
from .selection import Selection
from .tables import Columns, Table, cell_text, cell_truth, plain

logger = logging.getLogger(__name__)

_MISSING = ("", "[]", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")  # with spreadsheets' errors
_MINUS_ONE = ("-1", "-1.0")
_MOSTLY_MISSING = ("NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NAN", "NULL", "null", "\\N", "None", "?", "-")
_NO_CLASS = "Unlabeled"  # Roboflow's column for images without one
_ROW_NUMBERS = ("", "id", "index", "unnamed:0")
_LABEL_STUDIO_MARKS = {"annotationid", "annotator"}
_LABEL_STUDIO_COLUMNS = {*_LABEL_STUDIO_MARKS, "createdat", "updatedat", "leadtime", "agreement"}
_WRITTEN_LIST = re.compile(r"""\[?\{\s*".*|[\[(]\s*["'].*["']\s*,\s*["'].*""", re.DOTALL)  # by JSON or Python
_LIKE_A_LIST = re.compile(r"""\w\s*[|;]\s*\w|^\[(.*[,"'].*|\d+)\]$|^\d+([\s,]+\d+)+$""")  # a|b, ['a'], 16 0
SURVEY_COLUMN = "surveyed as"  # marks a survey page's list, in which each label is one name that a person typed
_WORD = re.compile(r"[^\W\d][\w'-]*")
_FRACTION = re.compile(r"[-+]?\d*\.0*[1-9]\d*")


def read_labels(selection: Selection, columns: Columns) -> tuple[list[str], Sequence[str], str]:
    """Each selected row's class, the order of classes if the table gives one, and in words where they stand."""
    table = selection.table
    rows = sorted([*selection.rows, *selection.repeats])
    taken = [selection.image_column, selection.split_column and selection.split_column.name]
    others = [name for name in table.scalar_columns() if name not in taken and plain(name) not in _ROW_NUMBERS]
    is_chosen = columns.label is not None
    is_named = is_chosen or bool(columns.candidates("label", table.header, table.typed.get("label", ())))
    if not is_chosen:
        _refuse_label_studios_mixture(table.name, others)
        if classes := _roboflows_classes(table, rows) or ([] if is_named else _one_hot_classes(table, others, rows)):
            names = _one_hot_labels(table, classes, rows)
            return _of_first_rows(selection, names), classes, "a column of 0 and 1 for each class"
    column = others[0] if not is_named and _is_image_and_name(selection, others) else columns.pick("label", table)
    cells = table.cells(column)
    declared = [name.strip() for name in table.class_names(column)]
    is_surveys = SURVEY_COLUMN in table.header and all(cells[row] for row in rows)
    names = label_texts(
        {row: cells[row] for row in rows},
        table.place,
        are_names=bool(declared) or is_surveys,
        if_a_class="make sure that the column is called 'label', and name it with label_column (--label-column)",
        chosen_column=column if is_chosen else None,
        split=selection.split,
    )
    origin = f"the column {column!r}"
    numbers = {name: name.removesuffix(".0") for name in set(names.values())}
    if not is_chosen and len(numbers) == 1 and plain(column) in ("class", "category"):
        _refuse_better_columns(selection, column, others)
    are_numbers = not (is_chosen or is_surveys) and table.is_list and all(map(str.isdecimal, numbers.values()))
    if are_numbers and (found := class_list(Path(table.name), set(numbers.values()))):
        file, by_number = found
        names = {row: by_number[int(numbers[name])] for row, name in names.items()}
        declared, origin = list(by_number.values()), f"{origin}, with the names in {file.name}"
    return _of_first_rows(selection, names), declared, origin


def label_texts(
    cells: Mapping[int, Any],
    place: Callable[[int], str],
    *,
    are_names: bool,
    if_a_class: str,
    chosen_column: str | None = None,
    split: str | None = None,
) -> dict[int, str]:
    """Each row's class.

    With `are_names` any text is one, and no number is. In a `chosen_column`, "16 0" and 0.5 are. "NA" and -1 are
    only if that column would have been found anyway, and so was named for their sake.
    """
    texts = {row: _text(cell) if isinstance(cell, str) or not are_names else "" for row, cell in cells.items()}
    distinct = set(texts.values())
    markers = {*_MOSTLY_MISSING, *(() if _are_signed(distinct) else _MINUS_ONE), *filter(means_unlabelled, distinct)}
    is_confirmed = chosen_column and Columns().candidates("label", [chosen_column])
    missing = {""} if are_names else {*_MISSING, *(() if is_confirmed else markers)}
    if unlabelled := [row for row, text in texts.items() if text in missing]:
        first = unlabelled[0]
        advice = f"{len(unlabelled)} of {len(texts)} rows lack one: label them, or take them out."
        if split and len(unlabelled) == len(texts):
            advice = f"The split {split!r} has no labels at all: name another with split (--split)."
        if texts[first] in markers:
            advice += f" If that is a class, {if_a_class}."
        raise (NoLabelsError if len(unlabelled) == len(texts) else ValueError)(
            f"{place(first)} needs one label, as text or a whole number, and has {cells[first]!r:.60}. {advice}"
        )
    if not are_names:
        _check_each_is_one_class(texts, place, chosen_column is not None)
    return texts


def _text(cell: Any) -> str:
    is_label = isinstance(cell, str | int) or (isinstance(cell, float) and cell.is_integer())
    return cell_text(cell) if is_label else ""


def _are_signed(labels: set[str]) -> bool:
    """-1 marks an unlabelled row, except beside other negative numbers, or beside 1 alone."""
    others = {label.removesuffix(".0") for label in labels} - {"-1"}
    return others in ({"1"}, {"+1"}) or any(re.fullmatch(r"-[\d.]+", label) for label in others)


def _check_each_is_one_class(texts: Mapping[int, str], place: Callable[[int], str], is_chosen: bool) -> None:
    first_rows: dict[str, int] = {}
    for row, text in texts.items():
        first_rows.setdefault(text, row)
    parts = {text: [part.strip() for part in re.split(r"[|;,]", text)] for text in first_rows}
    uses = Counter(part for listed in parts.values() for part in set(listed))  # by how many different labels
    doubts = []
    for text, row in first_rows.items():
        listed = [part.strip() in first_rows for part in parts[text]]
        if _WRITTEN_LIST.fullmatch(text) or (len(listed) > 1 and all(listed)):
            raise ValueError(
                f"{place(row)} has several labels, {text!r:.80}, and an image has one class. "
                "Keep one, or give the combination a name of its own."
            )
        words = re.split(r"[\s/+&]+", text)
        joins_classes = len(words) > 1 and all(word in first_rows for word in words)
        shares_a_part = len(listed) > 1 and any(uses[part] > 1 for part in parts[text])
        if joins_classes or shares_a_part or _LIKE_A_LIST.search(text) or _FRACTION.fullmatch(text):
            doubts.append(f"{place(row)} has {text!r:.80}, which may be several labels or a measurement.")
    if doubts and not is_chosen:
        raise ValueError(f"{doubts[0]} If it is one class, name its column with label_column (--label-column).")
    if doubts:
        logger.warning("%s It is read as one class.", doubts[0])


def _refuse_label_studios_mixture(name: str, others: Sequence[str]) -> None:
    """Its CSV and JSON-MIN exports do not tell the annotations from the columns that were imported."""
    fields = [column for column in others if plain(column) not in _LABEL_STUDIO_COLUMNS]
    if _LABEL_STUDIO_MARKS.issubset(map(plain, others)) and len(fields) > 1:
        raise ValueError(
            f"Cannot tell which of {fields!r:.300} in {name} holds Label Studio's annotations, and which were "
            "imported. Name one with label_column (--label-column)."
        )


def _is_image_and_name(selection: Selection, others: Sequence[str]) -> bool:
    """Whether it is like Kaggle's `id,breed`: two columns, and the second holds no number, file or caption."""
    if len(selection.table.header) != 2 or len(others) != 1:
        return False
    cells = selection.table.cells(others[0])
    return all(isinstance(cells[row], str) and _WORD.fullmatch(cells[row]) for row in selection.rows)


def _of_first_rows(selection: Selection, names: Mapping[int, str]) -> list[str]:
    """The selected rows' labels, with which those of repeated rows must agree."""
    table = selection.table
    if table.is_list:
        names = {row: unicodedata.normalize("NFC", name) for row, name in names.items()}
    for row, first in selection.repeats.items():
        if names[row] != names[first]:
            file = table.cells(selection.image_column)[row]
            raise ValueError(
                f"{table.place(row)} labels {file} as {names[row]!r}, but an earlier line has {names[first]!r}. "
                "An image has one class, so keep one row for it."
            )
    return [names[row] for row in selection.rows]


def _refuse_better_columns(selection: Selection, column: str, others: Sequence[str]) -> None:
    """As where the column "class" says Aves throughout, beside one of species."""
    for name in others:
        cells = selection.table.cells(name)
        values = {_text(cells[row]) for row in selection.rows} - {""}
        if len(values) > 1 and not re.search(r"\d", "".join(values)):
            raise ValueError(
                f"The column {column!r} of {selection.table.name} gives every image the same class, while {name!r} "
                f"has {len(values)} values. Name the one with the labels with label_column (--label-column)."
            )


def _roboflows_classes(table: Table, rows: Sequence[int]) -> Sequence[str]:
    """In Roboflow's list each column after the first is a class, whatever it is called."""
    classes = table.header[1:]
    is_plain_list = len(classes) == 1 and bool(Columns().matches("label", classes))
    if Path(table.name).name != ROBOFLOW_LIST or is_plain_list or len(set(table.header)) < len(table.header):
        return []
    return classes if all(_holds_marks(table.cells(name), rows) for name in classes) else []


def _one_hot_classes(table: Table, columns: Sequence[str], rows: Sequence[int]) -> Sequence[str]:
    """The `columns`, if they are a class each. Where only some are, another may hold the labels."""
    classes = [name for name in columns if _holds_marks(table.cells(name), rows)]
    if len(classes) < 2 or len(set(columns)) < len(columns):
        return []
    if others := [name for name in columns if name not in classes]:
        raise ValueError(
            f"Cannot tell which column of {table.name} holds the labels. If it is one of {others!r:.200}, name it with "
            f"label_column (--label-column). If instead {classes!r:.200} are a class each, "
            "pass a copy with only those columns and the images."
        )
    return classes


def _one_hot_labels(table: Table, classes: Sequence[str], rows: Sequence[int]) -> dict[int, str]:
    cells = {name: table.cells(name) for name in classes if name != _NO_CLASS}
    labels = {}
    for row in rows:
        marks = {name: cell_truth(column[row]) for name, column in cells.items()}
        if odd := [name for name, mark in marks.items() if mark is None]:
            raise ValueError(f"{table.place(row)} needs 0 or 1 for {odd[0]!r}, and has {cells[odd[0]][row]!r:.60}.")
        marked = [name for name, mark in marks.items() if mark]
        if len(marked) != 1:
            problem = f"several labels, {marked!r:.80}" if marked else "no label"
            raise ValueError(
                f"{table.place(row)} has {problem}, and an image has one class. Mark one class with 1, or take the "
                "row out. If one column holds the labels, name it with label_column (--label-column)."
            )
        labels[row] = marked[0]
    return labels


def _holds_marks(cells: Sequence[Any], rows: Sequence[int]) -> bool:
    """Mostly, so that a mistyped cell gets named."""
    marks = [cell_truth(cells[row]) for row in rows if cell_text(cells[row])]
    return 2 * marks.count(None) < len(marks)
