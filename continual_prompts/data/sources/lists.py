"""Files that list images and labels: which they are, and their rows, from CSV as spreadsheets save it or from JSON."""

import csv
import io
import json
import re
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..images.pictures import SUFFIXES as IMAGE_SUFFIXES
from ..names import NoLabelsError
from .folders import is_image
from .splits import is_split_name, split_kind
from .tables import Columns, Table, cell_text

_CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".parquet", *_CSV_SUFFIXES, *_JSON_SUFFIXES)
_VAGUE_SUFFIXES = (".txt", ".json", ".xml", ".mat")  # most such files are no lists
PLAIN_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix not in _VAGUE_SUFFIXES)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_LIST_WORDS = re.compile(r"label|annotation|list|project-\d", re.IGNORECASE)
_SUBMISSION = re.compile(r"(sample|example).?submission|submission.?(sample|example|format)", re.IGNORECASE)
ROBOFLOW_LIST = "_classes.csv"
_CLASS_LIST = re.compile(r"(labels|classes|(class|label)[_-]?names|synset_words)\.txt", re.IGNORECASE)
_SEPARATORS = ",;\t|"
_HEADER_ROWS = 20  # a title or Excel's "sep=" line may stand above the header
_FILE = rf".+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})"
_FILE_AND_REST = re.compile(rf'"?({_FILE})"?\s+(.+)', re.IGNORECASE)
_FORMULA_GUARD = re.compile(r"""(^|;)'(?=[ "']*[-=+@])""")  # as our own CSV files have it, for spreadsheets
_FIFTYONE_COLUMNS = ("image in data/", "label")
_EXAMPLE = '{"file": "a.jpg", "label": "heron"}'

Items = Iterator[tuple[str, Any]]  # where each stands, and its value
Lines = Iterator[tuple[str, list[str]]]  # where each row stands, and its cells


def is_list(file: Path) -> bool:
    """Whether a file that lies in a folder may hold its labels."""
    if is_sample_submission(file):
        return False
    if file.suffix.lower() in _VAGUE_SUFFIXES:
        return bool(split_kind(file.stem) or _LIST_WORDS.search(file.stem))
    return file.suffix.lower() in (*SUFFIXES, *_SPREADSHEET_SUFFIXES)


def is_sample_submission(file: Path) -> bool:
    """A contest's form for answers, whose labels are placeholders."""
    return _SUBMISSION.search(file.stem) is not None


def is_webdataset(file: Path) -> bool:
    """Whether it is a tar file that starts with an image and, under the same name, its label."""
    if not file.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return False
    try:
        with tarfile.open(file) as archive:
            members = [Path(member.name) for member in islice(archive, 10)]
    except (tarfile.TarError, EOFError):
        return False
    images = filter(is_image, members)
    return any(image.with_suffix(suffix) in members for image in images for suffix in (".cls", ".json", ".txt"))


def open_label_files(folder: Path, images: Sequence[Path]) -> Table:
    files = [image.with_suffix(".cls") for image in images]
    labels = [read_text(file).strip() if file.is_file() else "" for file in files]
    rows = [(image.name, label) for image, label in zip(images, labels, strict=True)]
    return Table(str(folder), "images with .cls files", ["file", "cls"], folder, rows, [*map(str, files)])


def open_list(path: Path, columns: Columns) -> Table:
    suffix = path.suffix.lower()
    if suffix in _CSV_SUFFIXES:
        return _open_csv(path, columns)
    if suffix in _JSON_SUFFIXES:
        return _open_json(path, columns)
    if suffix == ".parquet" or is_webdataset(path):
        from .data_sets import open_shard

        return open_shard(path)
    raise ValueError(
        f"{path} is not a folder per class, nor a .csv, .tsv, .txt, .json, .jsonl or .parquet file. "
        "Unpack an archive, or save a spreadsheet as CSV with the encoding UTF-8."
    )


def open_file_list(path: Path, columns: Columns) -> Table | None:
    """A list that has one file a line, under a header or none, and nothing else."""
    if path.suffix.lower() not in _CSV_SUFFIXES or not path.is_file():
        return None
    text = read_text(path)
    lines = list(_cells(path, text, "," if path.suffix.lower() == ".csv" else "\t"))
    if not lines:
        raise ValueError(f"{path} lists no images.")
    _, (first, *others) = lines[0]
    if any(others) or re.search(f"[{_SEPARATORS}]", first) or any(any(cells[1:]) for _, cells in lines):
        return None
    has_header = "." not in first
    table = _table(path, columns, [first if has_header else "file"], iter(lines[has_header:]))
    table.typed = {"image": list(table.header)}
    return table


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from None


def _open_csv(path: Path, columns: Columns) -> Table:
    text = read_text(path)
    found = _below_header(path, text, lambda row: all(columns.matches(role, row) for role in ("image", "label")))
    if not found and (lines := _without_header(path, text)):
        table = _table(path, columns, ["file", "label"], lines)
        table.kind += ", read as if its header were file,label"
        _refuse_what_are_no_labels(path, table.cells("label"))
        return table
    if found := found or _below_header(path, text, lambda row: len(row) > 1 and bool(columns.candidates("image", row))):
        return _table(path, columns, *found)
    first_line = text.strip().partition("\n")[0]
    raise (NoLabelsError if first_line and open_file_list(path, columns) else ValueError)(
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
            is_plain = not (text.startswith("#") or all(re.search(r"[\s:,]\d+$", line) for line in lines))
            is_counted = len(numbered) == len(lines) or (is_plain and 0 in map(int, numbers))  # or it may start at 1
            if not is_counted or len({names.get(int(number), "") for number in numbers} - {""}) < len(numbers):
                raise ValueError(
                    f"{file} does not tell for certain which name each number in {path} has. Start each "
                    "line with its number, or name the column with label_column (--label-column) to keep the numbers."
                )
            return file, names
    return None


def _table(path: Path, columns: Columns, header: list[str], lines: Lines) -> Table:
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
    typed = {"image": header[:1]} if path.name == ROBOFLOW_LIST and header[0] == "filename" else {}
    return Table(str(path), f"the list {path.name}", header, path.parent, rows, places, typed)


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


def _refuse_what_are_no_labels(path: Path, cells: Sequence[str]) -> None:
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
            cells = [_FORMULA_GUARD.sub(r"\1", cell.strip()) for cell in row]
            if any(cells):
                yield f"{path}, line {min(reader.line_num, last_line)}", cells
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num} is not CSV: {error}.") from None
    if row and start < last_line and separator in row[-1]:
        raise ValueError(f"{path}, line {start} opens a quote that is never closed, which hides the lines after it.")


def _open_json(path: Path, columns: Columns) -> Table:
    places = []
    records = []
    spellings: dict[str, str] = {}
    questions: dict[str, Any] = {}  # those of Label Studio's that are answered by choices
    has_tasks = False
    for where, record in _items(path):
        if not isinstance(record, dict):
            raise ValueError(f"{where} must be an object, such as {_EXAMPLE}.")
        is_annotated = isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)
        if is_task := is_annotated and not columns.matches("image", list(record)):  # of Label Studio
            has_tasks = True
            answers = _answers(record, where)
            questions |= answers
            imported_labels = columns.matches("label", list(record["data"])) if columns.label is None else []
            record = {name: value for name, value in record["data"].items() if name not in imported_labels} | answers
        for role in ("image",) if is_task else ("image", "label"):  # joined lists may call one column by two names
            if len(names := columns.matches(role, list(record))) == 1:
                record[spellings.setdefault(role, names[0])] = record.pop(names[0])
        places.append(where)
        records.append(record)
    if not records:
        raise ValueError(f"{path} holds no labelled images.")
    if has_tasks and not questions and columns.label is None:
        raise ValueError(
            f"{path} has no annotations of the type choices, and no others are read. Label the images with Label "
            "Studio's Choices, or name a field of the tasks' data with label_column (--label-column)."
        )
    header = list(dict.fromkeys(name for record in records for name in record))
    rows = [tuple(map(record.get, header)) for record in records]
    is_fiftyones = header == list(_FIFTYONE_COLUMNS)
    folder = path.parent / "data" if is_fiftyones else path.parent
    typed = {"image": header[:1]} if is_fiftyones else {"label": list(questions)}
    return Table(str(path), f"the list {path.name}", header, folder, rows, places, typed)


def _items(path: Path) -> Items:
    text = read_text(path)
    if path.suffix.lower() != ".json":
        lines = enumerate(text.split("\n"), start=1)
        return ((f"{path}, line {number}", _parse(line, path, number)) for number, line in lines if line.strip())
    items = _parse(text, path, 1)
    if isinstance(items, dict) and isinstance(items.get("labels"), dict):
        return _fiftyones(path, items["labels"], items.get("classes"))
    if not isinstance(items, list):
        raise ValueError(
            f"{path} must be an array of objects, such as [{_EXAMPLE}]. Formats for object detection, such as COCO, "
            "are not read: export the data for classification."
        )
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, start=1))


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"{path}, line {first_line} has brackets that are nested too deeply.") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {first_line + error.lineno - 1} is not JSON: {error.msg} (column {error.colno}). "
            "If a list has one object a line, end its name in .jsonl, and if it is one array, in .json."
        ) from None


def _fiftyones(path: Path, labels: dict[str, Any], classes: Any) -> Items:
    """A label is a name or its place in `classes`, alone or in an object."""
    names = {str(number): name for number, name in enumerate(classes)} if isinstance(classes, list) else {}
    for file, value in labels.items():
        label = value.get("label") if isinstance(value, dict) else value
        name = names.get(cell_text(label)) if names and label not in classes and cell_text(label).isdecimal() else label
        yield f"{path}, entry {file!r:.80}", dict(zip(_FIFTYONE_COLUMNS, (file, name), strict=True))


def _answers(task: dict[str, Any], where: str) -> dict[str, Any]:
    """The choice for each question, or a list of them. Annotators who agree give one."""
    answers: dict[str, dict[str, None]] = defaultdict(dict)
    try:
        for annotation in task["annotations"]:
            for result in () if annotation.get("was_cancelled") else annotation["result"]:
                if result["type"] == "choices":
                    answers[str(result["from_name"])] |= dict.fromkeys(result["value"]["choices"])
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{where} is not a task as Label Studio exports it. Export it again, as CSV.") from None
    return {name: next(iter(choices)) if len(choices) == 1 else list(choices) for name, choices in answers.items()}
