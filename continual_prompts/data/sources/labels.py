"""A table's labels: from one column, or from a column of 0 and 1 for each class."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..names import means_unlabelled
from .cells import cell_text
from .columns import Columns, plain
from .lists import class_list
from .one_hot import are_one_hot, is_roboflows, one_hot_labels
from .rows import Selection

logger = logging.getLogger(__name__)

_SPREADSHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")
_MISSING = ("", "[]", *_SPREADSHEET_ERRORS)
_MINUS_ONE = ("-1", "-1.0")
_MOSTLY_MISSING = ("NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NAN", "NULL", "null", "\\N", "None", "?", "-")
_ROW_NUMBERS = ("", "id", "index", "unnamed:0")
_LABEL_STUDIO_MARKS = {"annotationid", "annotator"}
_LABEL_STUDIO_COLUMNS = {*_LABEL_STUDIO_MARKS, "createdat", "updatedat", "leadtime", "agreement"}
_WRITTEN_LIST = re.compile(r"""\[?\{\s*".*|[\[(]\s*["'].*["']\s*,\s*["'].*""", re.DOTALL)  # by JSON or Python
_LIKE_A_LIST = re.compile(r"""\w\s*[|;]\s*\w|^\[(.*[,"'].*|\d+)\]$|^\d+([\s,]+\d+)+$""")  # a|b, ['a'], 16 0
_WORD = re.compile(r"[^\W\d][\w'-]*")
_FRACTION = re.compile(r"[-+]?\d*\.0*[1-9]\d*")


class Labels(NamedTuple):
    names: list[str]  # one for each selected row
    class_order: Sequence[str]
    origin: str  # in words


def read_labels(selection: Selection, columns: Columns) -> Labels:
    table = selection.table
    rows = sorted([*selection.rows, *selection.repeats])
    others = _other_columns(selection)
    if columns.label is None:
        _refuse_label_studios_mixture(table.name, others)
    is_unnamed = columns.label is None and not columns.candidates("label", table.header, table.typed("label"))
    is_by_roboflow = columns.label is None and is_roboflows(table, rows)
    if is_by_roboflow or (is_unnamed and are_one_hot(table, others, rows)):
        classes = table.header[1:] if is_by_roboflow else others
        names = one_hot_labels(table, classes, rows)
        return Labels(_of_first_rows(selection, names), classes, "a column of 0 and 1 for each class")
    if is_unnamed and _is_image_and_name(selection, others):
        (column,) = others
    else:
        column = columns.pick("label", table.header, table.name, table.typed("label"))
    cells = table.cells(column)
    declared = [name.strip() for name in table.class_names(column)]
    part = f" The split {selection.split!r} has no labels at all: name another with split (--split)."
    has_usual_name = bool(Columns().candidates("label", [column]))
    naming = f"name the column {column!r}" if has_usual_name else "call the column 'label', and name it"
    names = label_texts(
        {row: cells[row] for row in rows},
        table.place,
        are_names=bool(declared),
        is_chosen=columns.label is not None,
        is_confirmed=columns.label is not None and has_usual_name,
        if_a_class=f"{naming} with label_column (--label-column)",
        if_all_missing=part if selection.split else "",
    )
    origin = f"the column {column!r}"
    if columns.label is None and len(set(names.values())) == 1 and plain(column) in ("class", "category"):
        _refuse_better_columns(selection, column, others)
    numbers = {name: name.removesuffix(".0") for name in set(names.values())}
    are_numbers = columns.label is None and table.is_list and all(map(str.isdecimal, numbers.values()))
    if are_numbers and (found := class_list(Path(table.name), set(numbers.values()))):
        file, by_number = found
        names = {row: by_number[int(numbers[name])] for row, name in names.items()}
        declared, origin = list(by_number.values()), f"{origin}, with the names in {file.name}"
    return Labels(_of_first_rows(selection, names), declared, origin)


def label_texts(
    cells: Mapping[int, Any],
    place: Callable[[int], str],
    *,
    are_names: bool,
    if_a_class: str,
    is_chosen: bool = False,
    is_confirmed: bool = False,
    if_all_missing: str = "",
) -> dict[int, str]:
    """Each row's class.

    With `are_names` any text is one, and no number is. In a column that `is_chosen` by the user, "16 0" and 0.5 are.
    "NA" and -1 are only if it `is_confirmed`: named although it would have been found, and so for their sake.
    """
    texts = {row: _text(cell) if isinstance(cell, str) or not are_names else "" for row, cell in cells.items()}
    markers = {*_MOSTLY_MISSING, *(() if _are_signed(dict.fromkeys(texts.values())) else _MINUS_ONE)}
    markers.update(filter(means_unlabelled, set(texts.values())))
    missing = {""} if are_names else {*_MISSING, *(() if is_confirmed else markers)}
    if unlabelled := [row for row, text in texts.items() if text in missing]:
        first = unlabelled[0]
        advice = f" {len(unlabelled)} of {len(texts)} rows lack one: label them, or take them out."
        if len(unlabelled) == len(texts) and if_all_missing:
            advice = if_all_missing
        if texts[first] in markers:
            advice += f" If that is a class, {if_a_class}."
        raise ValueError(
            f"{place(first)} needs one label, as text or a whole number, and has {cells[first]!r:.60}.{advice}"
        )
    if not are_names:
        _check_each_is_one_class(texts, place, is_chosen)
    return texts


def _text(cell: Any) -> str:
    is_label = isinstance(cell, str | int) or (isinstance(cell, float) and cell.is_integer())
    return cell_text(cell) if is_label else ""


def _are_signed(labels: Mapping[str, None]) -> bool:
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
    table = selection.table
    if len(table.header) != 2 or len(others) != 1:
        return False
    cells = table.cells(others[0])
    return all(isinstance(cells[row], str) and _WORD.fullmatch(cells[row]) for row in selection.rows)


def _other_columns(selection: Selection) -> list[str]:
    taken = [selection.image_column]
    if selection.split_column:
        taken.append(selection.split_column.name)
    return [name for name in selection.table.scalar_columns() if name not in taken and plain(name) not in _ROW_NUMBERS]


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
