"""Lists of files and labels: CSV as spreadsheets save it, and JSON Lines."""

import csv
import io
import json
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from .columns import Columns, label_text

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
_HEADER_ROWS = 20  # a title or Excel's "sep=" line may stand above the header

Row = tuple[str, Any, Any]  # where it stands, its file, its label


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


def read_list(path: Path, columns: Columns) -> tuple[list[str], list[str]]:
    """The listed images, whose paths start at the list's own folder, and their labels."""
    read_rows = _json_rows if path.suffix.lower() in (".jsonl", ".ndjson") else _csv_rows
    labels: dict[str, str] = {}
    for where, file, value in read_rows(path, columns):
        if not isinstance(file, str) or not file.strip():
            raise ValueError(f"{where} names no file.")
        image = str(path.parent / file.strip().replace("\\", "/"))
        label = unicodedata.normalize("NFC", label_text(value, where).strip())
        if labels.setdefault(image, label) != label:
            raise ValueError(f"{where} labels {file} as {label!r}, but an earlier line has {labels[image]!r}.")
    return list(labels), list(labels.values())


def _json_rows(path: Path, columns: Columns) -> Iterator[Row]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{where} is not JSON: {error.msg}. Each line must be one whole object.") from None
        if not isinstance(row, dict):
            raise ValueError(f'{where} must be an object, such as {{"file": "a.jpg", "label": "heron"}}.')
        yield where, row[columns.pick("image", list(row), where)], row[columns.pick("label", list(row), where)]


def _csv_rows(path: Path, columns: Columns) -> Iterator[Row]:
    header, rows = _below_header(path, columns)
    image, label = (header.index(columns.pick(role, header, str(path))) for role in ("image", "label"))
    for where, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(f"{where} has more cells than the header. Put quotes around text with a separator in it.")
        if cells[: len(header)] != header:  # lists that were joined repeat their header
            cells += [""] * len(header)
            if "\n" in cells[image] + cells[label]:
                raise ValueError(f"{where} has a line break inside a cell. Is a closing quote missing?")
            yield where, cells[image], cells[label]


def _below_header(path: Path, columns: Columns) -> tuple[list[str], Iterator[tuple[str, list[str]]]]:
    """The first row that names both columns under some separator, and the rows after it."""
    text = read_text(path)
    for separator in ",;\t|":
        rows = _cells(path, text, separator)
        for _, cells in islice(rows, _HEADER_ROWS):
            if columns.matches("image", cells) and columns.matches("label", cells):
                return cells, rows
    first_line = text.strip().partition("\n")[0]
    raise ValueError(
        f"{path} needs a header with a file and a label column, such as 'file,label', and starts with "
        f"{first_line!r:.80}. Name other columns with image_column and label_column (--image-column, --label-column)."
    )


def _cells(path: Path, text: str, separator: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            where = f"{path}, line {reader.line_num}"
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield where, cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num} is not CSV: {error}.") from None
