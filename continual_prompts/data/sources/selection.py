"""The rows of a table that are asked for, and the image that each one's cell holds or names."""

# ruff: noqa: PTH110, PTH112, PTH113 (pathlib raises an error for a cell that is too long to be a name)
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..images.clips import names_a_clip
from ..images.inputs import EncodedImage, ImageSource, UnreadableImageError, named_errors
from .folders import Walk, is_image
from .splits import ALL_ROWS, Splits, choose_split, preferences, usual_spelling
from .tables import CLIP_COLUMNS, Columns, Table, cell_text, find_split_column, plain

ADDRESS = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_LABEL_STUDIO = re.compile(r"(https?://[^/]+)?/data/(local-files/?\?d=(?P<local>.+)|(?P<upload>upload/.+))")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio puts before a file's own name
_FOLDER_COLUMNS = ("relativepath", "folder", "subfolder", "directory", "dir")

Folder = str | os.PathLike[str]
ByName = dict[str, list[Path]]  # images, by their names with and without the extension


class Selection(Sequence[ImageSource]):
    """The images of one split, each fetched when it is asked for. Any other column can be read along its `rows`."""

    def __init__(
        self,
        table: Table,
        columns: Columns,
        splits: Splits,
        image_folder: Folder | None,
        *,
        keeps_repeats: bool = False,
    ) -> None:
        folder = table.folder if image_folder is None else Path(image_folder).expanduser()
        if image_folder is not None and not folder.is_dir():
            raise FileNotFoundError(f"The image_folder (--image-folder) {folder.absolute()} is not an unpacked folder.")
        self.table = table
        self.image_column = columns.pick("image", table)
        self.split_column = find_split_column(table, splits, columns.label)
        self.split, self.rows = self._split_and_rows(splits)
        self._locator = Locator(folder, looks_below=image_folder is not None)
        cells = table.image_cells(self.image_column)
        self._cells = self._with_folders(cells) if table.is_list else cells
        self._refuse_if_none_is_there()
        self.repeats = self._repeats() if table.is_list and not keeps_repeats else {}
        self.rows = [row for row in self.rows if row not in self.repeats]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        cell = self._cells[self.rows[index]]
        if file := _file_in(cell):
            return self._fetch(self._locator.locate(file))
        if not isinstance(cell, dict | bytes | str | None):
            return cell  # a PIL image or an array
        parts: dict[str, Any] = cell if isinstance(cell, dict) else {"bytes": cell}
        name = self.table.place(self.rows[index]).replace("Row", "row", 1)
        return EncodedImage(name, parts.get("bytes") or b"", self._is_clip(parts.get("path") or ""))

    def files(self) -> list[str]:
        """Each row's, or "" if it holds the image itself."""
        return [(file := _file_in(self._cells[row])) and self._locator.locate(file) for row in self.rows]

    def _split_and_rows(self, splits: Splits) -> tuple[str | None, Sequence[int]]:
        column = self.split_column
        all_rows = range(len(self.table.rows))
        if self.table.split or column is None or ALL_ROWS in preferences(splits):
            return self.table.split, all_rows
        if len(set(column.values)) == 1 and not isinstance(splits, str):
            return column.values[0], all_rows
        where = f"the column {column.name!r} of {self.table.name}"
        split = choose_split([*map(usual_spelling, preferences(splits))], column.splits, where)
        return split, [row for row in all_rows if column.values[row] == split]

    def _with_folders(self, files: Sequence[Any]) -> Sequence[Any]:
        """The files, each behind its folder if another column holds that, as more of them are then found."""
        sample = [row for row in _spread(self.rows, 20) if isinstance(files[row], str)]

        def joined(folders: Sequence[Any], row: int) -> str:
            return posixpath.join(cell_text(folders[row]), cell_text(files[row])).replace("\\", "/")

        def found(folders: Sequence[Any]) -> int:
            return sum(os.path.isfile(self._locator.folder / joined(folders, row)) for row in sample)

        likeliest = sorted(self.table.header, key=lambda name: plain(name) not in _FOLDER_COLUMNS)
        column = max(likeliest, key=lambda name: found(self.table.cells(name)))
        folders = self.table.cells(column)
        wins_a_tie = plain(column) in _FOLDER_COLUMNS
        if not found(folders) or found(folders) + wins_a_tie <= found([""] * len(files)):
            return files
        return [joined(folders, row) if cell_text(files[row]) else "" for row in range(len(files))]

    def _refuse_if_none_is_there(self) -> None:
        """One missing file is an unreadable image. All of them missing have a common cause."""
        missing = []
        for row in _spread(self.rows, 1000):
            path = self._locator.locate(file) if (file := _file_in(self._cells[row])) else None
            if path is None or path.startswith("hf://") or self._is_zipped(path) or os.path.isfile(path):
                return
            missing.append(path)
        if missing:
            raise UnreadableImageError(
                f"None of the images of {self.table.name} was found, in {len(missing)} row(s) that were tried. "
                f"{_why_missing(missing[0])} Paths start at {self._locator.folder.resolve()}. Check their spelling, "
                "unpack any archive, and give the images' folder as image_folder (--image-folder), or another column "
                "as image_column (--image-column)."
            )

    def _repeats(self) -> dict[int, int]:
        """For each row that names a file again, the row that named it first."""
        first_of_file: dict[str, int] = {}
        repeats = {}
        for row in self.rows:
            if isinstance(cell := self._cells[row], str | int | float | None):
                if not (file := cell_text(cell)):
                    raise ValueError(f"{self.table.place(row)} names no file.")
                if (first := first_of_file.setdefault(self._locator.locate(file), row)) != row:
                    repeats[row] = first
        return repeats

    def _fetch(self, path: str) -> str | EncodedImage:
        if self._is_zipped(path):
            from datasets.utils.file_utils import xopen

            with named_errors(path), xopen(path, "rb") as file:
                return EncodedImage(path, file.read(), self._is_clip(path))
        if path.startswith("hf://"):
            return _download(path)
        if ADDRESS.match(path):
            raise UnreadableImageError(_why_missing(path))
        if os.path.exists(path) and not os.path.isfile(path):
            raise UnreadableImageError(f"Cannot read {path}: it is a folder, a pipe or a device.")
        return path

    def _is_zipped(self, path: str) -> bool:
        """`datasets` refers to a file in an archive as zip://FILE::ARCHIVE."""
        return path.startswith("zip://") and not self.table.is_list

    def _is_clip(self, path: str) -> bool:
        has_clips = self.image_column in self.table.typed.get("clip", ()) or plain(self.image_column) in CLIP_COLUMNS
        return has_clips or names_a_clip(path.partition("::")[0])


class Locator:
    """Finds the files that cells name, starting at `folder`. With `looks_below`, a bare name may lie at any depth."""

    def __init__(self, folder: Path, looks_below: bool = False) -> None:
        self.folder = folder
        self.looks_below = looks_below
        self._siblings: dict[Path, ByName] = {}
        self._uploads: dict[Path, str] = {}

    def locate(self, cell: str) -> str:
        """The file's path, whether or not it exists. An address stays as it is."""
        cell = cell.replace("\\", "/")
        if (served := _LABEL_STUDIO.fullmatch(cell)) and not os.path.isfile(cell):
            path = self.folder / unquote(served["local"]) if served["local"] else self._upload(served["upload"])
        elif cell.startswith("file://"):
            path = self.folder / re.sub(r"^/(?=[A-Za-z]:)", "", unquote(cell.removeprefix("file://")))
        elif ADDRESS.match(cell):
            return cell
        else:
            path = self._in_any_form(cell)
        if not is_image(path) and not os.path.isfile(path):  # contests list `0a1b` for `0a1b.jpg`
            path = _only_one(path, self._images_in(path.parent))
        if self.looks_below and "/" not in cell and not os.path.isfile(path):
            path = _only_one(path, self._images_below)
        return str(path)

    def _images_in(self, folder: Path) -> ByName:
        if folder not in self._siblings:
            self._siblings[folder] = _by_name(sorted(folder.iterdir()) if os.path.isdir(folder) else ())
        return self._siblings[folder]

    @cached_property
    def _images_below(self) -> ByName:
        return _by_name(Walk().files(self.folder))

    def _in_any_form(self, cell: str) -> Path:
        """macOS writes an accent apart from its letter, so a list and the files may differ in that."""
        if cell.isascii():
            return self.folder / cell
        forms = (cell, unicodedata.normalize("NFC", cell), unicodedata.normalize("NFD", cell))
        return next(filter(os.path.isfile, (self.folder / form for form in forms)), self.folder / cell)

    def _upload(self, upload: str) -> Path:
        """`upload/3/1a2b3c4d-heron.jpg`, in Label Studio's media folder, in a part of it, or among the originals."""
        parts = unquote(upload).split("/")
        for start in range(len(parts)):
            if os.path.isfile(path := self.folder.joinpath(*parts[start:])):
                return path
        original = self.folder / _UPLOAD_PREFIX.sub("", parts[-1])
        if self._uploads.setdefault(original, upload) != upload:
            raise ValueError(
                f"Label Studio's {self._uploads[original]} and {upload} were both called {original.name}. "
                "Give its media folder, where they differ, as image_folder (--image-folder)."
            )
        return original


def _by_name(files: Iterable[Path]) -> ByName:
    by_name = defaultdict(list)
    for image in filter(is_image, files):
        by_name[image.name].append(image)
        by_name[image.stem].append(image)
    return by_name


def _only_one(path: Path, images: ByName) -> Path:
    first, *others = images.get(path.name, [path])
    if others:
        raise ValueError(
            f"{path.name} may be {first} or {others[0]}. Write whole paths into the list, or give an image_folder "
            "(--image-folder) that holds only one of them."
        )
    return first


def _file_in(cell: Any) -> str:
    """What the cell says of its file. Empty where it holds the image itself, or nothing."""
    if isinstance(cell, dict):
        return "" if cell.get("bytes") else cell_text(cell.get("path"))
    return cell_text(cell) if isinstance(cell, str | int | float | os.PathLike) else ""


def _download(address: str) -> str:
    """Into the Hub's cache, so that each pass over the images does not fetch them again."""
    from huggingface_hub import HfFileSystem, hf_hub_download

    with named_errors(f"{address} from the Hub"):
        file: Any = HfFileSystem().resolve_path(address)
        return hf_hub_download(file.repo_id, file.path_in_repo, repo_type=file.repo_type, revision=file.revision)


def _why_missing(path: str) -> str:
    if ADDRESS.match(path):
        return f"{path:.300} is an address, and images are not downloaded. Download them, and list their names or ids."
    return f"Cannot read {path:.300}: No such file."


def _spread(rows: Sequence[int], count: int) -> list[int]:
    """The first `count` rows, and about as many of the rest, evenly spaced."""
    return [*rows[:count], *rows[count :: max(1, len(rows) // count)]]
