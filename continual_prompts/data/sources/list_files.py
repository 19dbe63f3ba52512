"""Which files are lists of images and labels, and the reader for each."""

import re
import tarfile
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from . import json_lists, lists
from .columns import Columns
from .folders import is_image
from .rows import ListTable, Table
from .splits import split_kind

SUFFIXES = (".parquet", *lists.SUFFIXES, *json_lists.SUFFIXES)
_VAGUE_SUFFIXES = (".txt", ".json", ".xml", ".mat")  # most such files are no lists
PLAIN_SUFFIXES = tuple(suffix for suffix in SUFFIXES if suffix not in _VAGUE_SUFFIXES)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_LIST_WORDS = re.compile(r"label|annotation|list|project-\d", re.IGNORECASE)
_SUBMISSION = re.compile(r"(sample|example).?submission|submission.?(sample|example|format)", re.IGNORECASE)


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
    labels = [lists.read_text(file).strip() if file.is_file() else "" for file in files]
    rows = [(image.name, label) for image, label in zip(images, labels, strict=True)]
    return ListTable(str(folder), "images with .cls files", ["file", "cls"], folder, rows, [*map(str, files)])


def open_list(path: Path, columns: Columns) -> Table:
    suffix = path.suffix.lower()
    if suffix in lists.SUFFIXES:
        return lists.open_csv(path, columns)
    if suffix in json_lists.SUFFIXES:
        return json_lists.open_json(path, columns)
    if suffix == ".parquet" or is_webdataset(path):
        from .tables import open_shard

        return open_shard(path)
    if suffix in ARCHIVE_SUFFIXES:
        raise ValueError(f"{path} is an archive. Unpack it, and pass the folder or the list that it holds.")
    advice = " Save the sheet as CSV, with the encoding UTF-8." if suffix in _SPREADSHEET_SUFFIXES else ""
    raise ValueError(
        f"{path} is not a folder per class, nor a .csv, .tsv, .txt, .json, .jsonl or .parquet file.{advice}"
    )
