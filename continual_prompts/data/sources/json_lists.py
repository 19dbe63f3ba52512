"""Lists of files and labels in JSON: an object a line, an array of them, or Label Studio's or FiftyOne's export."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .cells import cell_text
from .columns import Columns
from .lists import read_text
from .rows import ListTable

SUFFIXES = (".jsonl", ".ndjson", ".json")
_FIFTYONE_COLUMNS = ("image in data/", "label")
_EXAMPLE = '{"file": "a.jpg", "label": "heron"}'

Items = Iterator[tuple[str, Any]]  # where each stands, and its value


def open_json(path: Path, columns: Columns) -> ListTable:
    is_array = path.suffix.lower() == ".json"
    places = []
    records = []
    spellings: dict[str, str] = {}
    questions: dict[str, str] = {}  # of Label Studio's tasks, with the type of each
    has_tasks = False
    for where, item in _array(path) if is_array else _lines(path):
        if not isinstance(item, dict):
            raise ValueError(f"{where} must be an object, such as {_EXAMPLE}.")
        is_task = _is_label_studio_task(item, columns)
        has_tasks |= is_task
        record = _flat_task(item, where, columns, questions) if is_task else item
        for role in ("image",) if is_task else ("image", "label"):  # joined lists may call one column by two names
            if len(names := columns.matches(role, list(record))) == 1:
                record[spellings.setdefault(role, names[0])] = record.pop(names[0])
        places.append(where)
        records.append(record)
    if not records:
        raise ValueError(f"{path} holds no labelled images.")
    choices = [name for name, kind in questions.items() if kind == "choices"]
    if has_tasks and not choices and columns.label is None:
        others = f", only of the type {' and '.join(sorted(set(questions.values()))):.200}" if questions else ""
        raise ValueError(
            f"{path} has no annotations of the type choices{others}. Label the images with Label Studio's Choices, "
            "or name a field of the tasks' data with label_column (--label-column)."
        )
    header = list(dict.fromkeys(name for record in records for name in record))
    rows = [tuple(map(record.get, header)) for record in records]
    is_fiftyones = header == list(_FIFTYONE_COLUMNS)
    folder = path.parent / "data" if is_fiftyones else path.parent
    roles = {"image": header[:1]} if is_fiftyones else {"label": choices}
    return ListTable(str(path), f"the list {path.name}", header, folder, rows, places, roles)


def _lines(path: Path) -> Items:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            where = f"{path}, line {number}"
            try:
                yield where, _parse(line, where)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{where} is not JSON: {error.msg}. Each line must be one whole object, unless the file's name "
                    "ends in .json."
                ) from None


def _array(path: Path) -> Items:
    try:
        items = _parse(read_text(path), path)
    except json.JSONDecodeError as error:
        advice = " If it has an object a line, end its name in .jsonl." if error.msg == "Extra data" else ""
        raise ValueError(f"{path} is not JSON: {error}.{advice}") from None
    if isinstance(items, dict) and {"images", "annotations"} <= items.keys():
        raise ValueError(
            f"{path} is in COCO's format, which marks objects within images. Export the data for classification, "
            "as a folder per class or as a CSV list."
        )
    if isinstance(items, dict) and isinstance(items.get("labels"), dict):
        return _fiftyones(path, items["labels"], items.get("classes"))
    if not isinstance(items, list):
        raise ValueError(f"{path} must be an array of objects, such as [{_EXAMPLE}].")
    return ((f"{path}, item {number}", item) for number, item in enumerate(items, start=1))


def _parse(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(f"{where} has brackets that are nested too deeply.") from None


def _fiftyones(path: Path, labels: dict[str, Any], classes: Any) -> Items:
    """A label is a name or its place in `classes`, alone or in an object."""
    names = {str(number): name for number, name in enumerate(classes)} if isinstance(classes, list) else {}
    for file, value in labels.items():
        label = value.get("label") if isinstance(value, dict) else value
        name = names.get(cell_text(label)) if names and label not in classes and cell_text(label).isdecimal() else label
        yield f"{path}, entry {file!r:.80}", dict(zip(_FIFTYONE_COLUMNS, (file, name), strict=True))


def _is_label_studio_task(item: dict[str, Any], columns: Columns) -> bool:
    has_its_parts = isinstance(item.get("data"), dict) and isinstance(item.get("annotations"), list)
    return has_its_parts and not columns.matches("image", list(item))


def _flat_task(task: dict[str, Any], where: str, columns: Columns, questions: dict[str, str]) -> dict[str, Any]:
    """The task's data, and a column for each question, which joins `questions`. Annotators who agree give one label."""
    answers: dict[str, list[str]] = {}
    try:
        for annotation in task["annotations"]:
            for result in () if annotation.get("was_cancelled") else annotation["result"]:
                if "from_name" in result:  # a relation between regions has none
                    questions[str(result["from_name"])] = str(result["type"])
                if result["type"] == "choices":
                    answers.setdefault(str(result["from_name"]), []).extend(result["value"]["choices"])
        distinct = {question: list(dict.fromkeys(choices)) for question, choices in answers.items()}
    except (KeyError, TypeError, AttributeError):
        raise ValueError(f"{where} is not a task as Label Studio exports it. Export it again, as CSV.") from None
    imported_labels = columns.matches("label", list(task["data"])) if columns.label is None else []
    data = {name: value for name, value in task["data"].items() if name not in imported_labels}
    return data | {name: choices[0] if len(choices) == 1 else choices for name, choices in distinct.items()}
