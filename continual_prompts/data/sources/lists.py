"""Lists of files and labels in text: CSV as spreadsheets save it, with or without a header."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from ..images.frames import SUFFIXES as IMAGE_SUFFIXES
from .columns import Columns
from .rows import ListTable
from .splits import is_split_name

SUFFIXES = (".csv", ".tsv", ".txt")
ROBOFLOW_LIST = "_classes.csv"
_CLASS_LIST = re.compile(r"(labels|classes|(class|label)[_-]?names|synset_words)\.txt", re.IGNORECASE)
_SEPARATORS = ",;\t|"
_HEADER_ROWS = 20  # a title or Excel's "sep=" line may stand above the header
_FILE = rf".+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_FILE_AND_REST = re.compile(rf'"?({_FILE})"?\s+(.+)', re.IGNORECASE)

Lines = Iterator[tuple[str, list[str]]]  # where each row stands, and its cells


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


def open_csv(path: Path, columns: Columns) -> ListTable:
    text = read_text(path)

    def names_both(cells: list[str]) -> bool:
        return bool(columns.matches("image", cells) and columns.matches("label", cells))

    def names_images(cells: list[str]) -> bool:
        return len(cells) > 1 and bool(columns.candidates("image", cells))

    if found := _below_header(path, text, names_both):
        return _table(path, f"the list {path.name}", columns, *found)
    if lines := _without_header(path, text):
        kind = f"the list {path.name}, read as if its header were file,label"
        table = _table(path, kind, columns, ["file", "label"], lines)
        _refuse_what_are_no_labels(path, table.cells("label"))
        return table
    if found := _below_header(path, text, names_images):
        return _table(path, f"the list {path.name}", columns, *found)
    first_line = text.strip().partition("\n")[0]
    raise ValueError(
        f"{path} needs a header with a file and a label column, such as 'file,label', and starts with "
        f"{first_line!r:.80}. Add that line, or name other columns with image_column and label_column "
        "(--image-column, --label-column)."
    )


def class_list(path: Path, numbers: set[str]) -> tuple[Path, dict[int, str]] | None:
    """The file beside the list `path` that names its `numbers`: a name a line, counted from 0 or after its number."""
    for file in sorted(path.parent.glob("*.txt")) if path.is_file() else ():
        text = read_text(file).rstrip() if _CLASS_LIST.fullmatch(file.name) and file != path else ""
        lines = [line.strip() for line in text.split("\n")]
        if text and not re.match(rf"{_FILE}\b", lines[0], re.IGNORECASE):  # else it is another list of images
            numbered = [match for line in lines if (match := re.fullmatch(r"(\d+)[\s:,]+(.+)", line))]
            names = {int(one[1]): one[2] for one in numbered} if len(numbered) == len(lines) else dict(enumerate(lines))
            if len({names.get(int(number), "") for number in numbers} - {""}) < len(numbers):
                raise ValueError(
                    f"{file} has no name of its own for each number in {path}, counting from {min(names)}. Start each "
                    "line with its number, or name the column with label_column (--label-column) to keep the numbers."
                )
            return file, names
    return None


def _table(path: Path, kind: str, columns: Columns, header: list[str], lines: Lines) -> ListTable:
    chosen = columns.candidates("image", header) + columns.candidates("label", header)
    one_liners = [index for index, name in enumerate(header) if name in chosen or len(header) == 2]
    rows = []
    places = []
    for where, cells in lines:
        if any(cells[len(header) :]):
            raise ValueError(f"{where} has more cells than the header. Put quotes around text with a separator in it.")
        if cells[: len(header)] != header:  # lists that were joined repeat their header
            cells += [""] * (len(header) - len(cells))
            if any("\n" in cells[index] for index in one_liners):
                raise ValueError(f"{where} has a line break inside a cell. Is a closing quote missing?")
            rows.append(tuple(cells))
            places.append(where)
    roles = {"image": header[:1]} if path.name == ROBOFLOW_LIST and header[0] == "filename" else {}
    return ListTable(str(path), kind, header, path.parent, rows, places, roles)


def _below_header(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> tuple[list[str], Lines] | None:
    """The first row that is a header under some separator, and the rows after it."""
    for separator in _SEPARATORS:
        lines = _cells(path, text, separator)
        for _, cells in islice(lines, _HEADER_ROWS):
            if is_header(cells):
                return cells, lines
    return None


def _without_header(path: Path, text: str) -> Lines | None:
    """Lines of a file and its label, if the first is one. Spaces may part them, as in `heron 1.jpg 0`."""
    for separator in _SEPARATORS:
        _, cells = next(_cells(path, text, separator), ("", []))
        if len(cells) > 1 and not any(cells[2:]) and re.fullmatch(_FILE, cells[0], re.IGNORECASE):
            return _cells(path, text, separator)
    return _at_spaces(path, text) if _FILE_AND_REST.fullmatch(text.strip().partition("\n")[0].strip()) else None


def _at_spaces(path: Path, text: str) -> Lines:
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if not line:
            continue
        where = f"{path}, line {number}"
        if not (match := _FILE_AND_REST.fullmatch(line)):
            raise ValueError(f"{where} must be a file and one label, such as 'heron.jpg 0', as the first line is.")
        file, label = match.groups()
        if not re.fullmatch(r'"[^"]+"|[^\s,;|]+', label):
            raise ValueError(
                f"{where} has {label!r:.60} after the file. Put quotes around it if it is one label. A list with "
                "more columns needs a header, such as 'file,label,split', and commas between its cells."
            )
        yield where, [file, label.strip('"')]


def _refuse_what_are_no_labels(path: Path, cells: list[str]) -> None:
    """Without a header, only the cells say what the second column is."""
    are_files = all(re.fullmatch(_FILE, cell, re.IGNORECASE) for cell in cells)
    are_splits = len(set(cells)) > 1 and all(map(is_split_name, cells))
    if are_files or are_splits:
        raise ValueError(
            f"The second column of {path} holds {'files' if are_files else 'splits'}, such as {cells[0]!r:.60}. "
            "If they are the labels, add the header 'file,label', and put commas between the cells."
        )


def _cells(path: Path, text: str, separator: str) -> Lines:
    # The added line gives an empty row, unless an open quote swallows it.
    reader = csv.reader(io.StringIO(f"{text}\n\n"), delimiter=separator, skipinitialspace=True)
    last_line = text.rstrip("\n").count("\n") + 1
    start = next_start = 1
    row: list[str] = []
    try:
        for row in reader:
            start, next_start = next_start, reader.line_num + 1
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield f"{path}, line {min(reader.line_num, last_line)}", cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num} is not CSV: {error}.") from None
    if row and start < last_line and separator in row[-1]:
        raise ValueError(f"{path}, line {start} opens a quote that is never closed, which hides the lines after it.")
