"""From a table's cell to its image: a path, an id, an address, or the image itself."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ..images.clips import names_a_clip
from ..images.inputs import EncodedImage, ImageSource, UnreadableImageError
from .folders import Walk, is_image

ADDRESS = re.compile(r"[a-z][a-z0-9+]+://", re.IGNORECASE)
_LABEL_STUDIO = re.compile(r"(https?://[^/]+)?/data/(local-files/?\?d=(?P<local>.+)|(?P<upload>upload/.+))")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # which Label Studio puts before a file's own name
_TRUTHS = dict.fromkeys(("", "0", "false", "no"), False) | dict.fromkeys(("1", "true", "yes"), True)
_SEARCH_LIMIT = 200_000  # files that are looked through, to say where a missing one lies


def cell_text(cell: Any) -> str:
    """Empty for a missing value. Tables that passed through pandas hold whole numbers as 3.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    is_missing = cell is None or (not isinstance(cell, str) and str(cell) in ("nan", "<NA>", "NaT"))
    return "" if is_missing else str(cell).strip()


def cell_truth(cell: Any) -> bool | None:
    """None for anything but 0 and 1, or a word for them. An empty cell is false."""
    return _TRUTHS.get(re.sub(r"\.0+$", "", cell_text(cell).casefold()))


def spread(rows: Sequence[int], count: int) -> list[int]:
    """The first `count` rows, and about as many of the rest, evenly spaced."""
    return [*rows[:count], *rows[count :: max(1, len(rows) // count)]]


def is_file(path: str | Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (pathlib raises an error for a cell that is too long to be a name)


class Locator:
    """Finds the files that cells name, starting at `folder`. With `looks_below`, a bare name may lie at any depth."""

    def __init__(self, folder: Path, looks_below: bool = False) -> None:
        self.folder = folder
        self.looks_below = looks_below
        self._images_by_stem: dict[Path, dict[str, list[Path]]] = {}
        self._uploads: dict[Path, str] = {}

    def locate(self, cell: str) -> str:
        """The file's path, whether or not it exists. An address stays as it is."""
        cell = cell.replace("\\", "/")
        if (served := _LABEL_STUDIO.fullmatch(cell)) and not is_file(cell):
            path = self.folder / unquote(served["local"]) if served["local"] else self._upload(served["upload"])
        elif cell.startswith("file://"):
            path = self.folder / re.sub(r"^/(?=[A-Za-z]:)", "", unquote(cell.removeprefix("file://")))
        elif ADDRESS.match(cell):
            return cell
        else:
            path = self._in_any_form(cell)
        if not is_image(path) and not is_file(path):
            path = self._with_extension(path)
        if self.looks_below and "/" not in cell and not is_file(path):
            path = self._below(path)
        return str(path)

    def _below(self, path: Path) -> Path:
        found = self._images_below.get(path.name, [path])
        if len(found) > 1:
            raise ValueError(
                f"{path.name} may be {found[0]} or {found[1]}. Give an image_folder (--image-folder) that holds only "
                "one of them, or write the paths into the list."
            )
        return found[0]

    @cached_property
    def _images_below(self) -> dict[str, list[Path]]:
        """By their names, with and without the extension."""
        by_name = defaultdict(list)
        for image in filter(is_image, Walk().files(self.folder)):
            by_name[image.name].append(image)
            by_name[image.stem].append(image)
        return by_name

    def _in_any_form(self, cell: str) -> Path:
        """macOS writes an accent apart from its letter, so a list and the files may differ in that."""
        if cell.isascii():
            return self.folder / cell
        forms = (cell, unicodedata.normalize("NFC", cell), unicodedata.normalize("NFD", cell))
        return next(filter(is_file, (self.folder / form for form in forms)), self.folder / cell)

    def _upload(self, upload: str) -> Path:
        """`upload/3/1a2b3c4d-heron.jpg`, in Label Studio's media folder, in a part of it, or among the originals."""
        parts = unquote(upload).split("/")
        for start in range(len(parts)):
            if is_file(path := self.folder.joinpath(*parts[start:])):
                return path
        original = self.folder / _UPLOAD_PREFIX.sub("", parts[-1])
        if self._uploads.setdefault(original, upload) != upload:
            raise ValueError(
                f"Label Studio's {self._uploads[original]} and {upload} were both called {original.name}. "
                "Give its media folder, where they differ, as image_folder (--image-folder)."
            )
        return original

    def _with_extension(self, path: Path) -> Path:
        """Contests list `0a1b` for `0a1b.jpg`."""
        if path.parent not in self._images_by_stem:
            by_stem = defaultdict(list)
            siblings = path.parent.iterdir() if os.path.isdir(path.parent) else ()  # noqa: PTH112 (as in is_file)
            for image in sorted(filter(is_image, siblings)):
                by_stem[image.stem].append(image)
            self._images_by_stem[path.parent] = by_stem
        found = self._images_by_stem[path.parent].get(path.name, [path])
        if len(found) > 1:
            raise ValueError(f"{path} may be {found[0].name} or {found[1].name}. Write the extension into the list.")
        return found[0]


class ImageCells(Sequence[ImageSource]):
    """The images in some rows of a column. Each is fetched when it is asked for."""

    schemes: tuple[str, ...] = ("hf://",)  # of the addresses that `fetch` reads

    def __init__(
        self,
        cells: Sequence[Any],
        rows: Sequence[int],
        locator: Locator,
        place: Callable[[int], str],
        holds_clips: bool = False,
    ) -> None:
        self.cells = cells
        self.rows = rows
        self.locator = locator
        self.place = place
        self.holds_clips = holds_clips

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        row = self.rows[index]
        cell = self.cells[row]
        if file := _file_in(cell):
            return self.fetch(self.locator.locate(file))
        if not isinstance(cell, dict | bytes | str | None):
            return cell  # a PIL image or an array
        parts: dict[str, Any] = cell if isinstance(cell, dict) else {"bytes": cell}
        is_clip = self.holds_clips or names_a_clip((parts.get("path") or "").partition("::")[0])
        return EncodedImage(self.place(row).replace("Row", "row", 1), parts.get("bytes") or b"", is_clip)

    def refuse_if_none_is_there(self, name: str) -> None:
        """One missing file is an unreadable image. All of them missing have a common cause."""
        missing = []
        for row in spread(self.rows, 1000):
            file = _file_in(self.cells[row])
            path = self.locator.locate(file) if file else None
            if path is None or path.startswith(self.schemes) or is_file(path):
                return
            missing.append(path)
        first = next(iter(missing), None)
        if first and ADDRESS.match(first):
            raise UnreadableImageError(f"{name} gives no image that is on this computer. {_about_address(first)}")
        if first:
            raise UnreadableImageError(
                f"None of the images of {name} was found, in {len(missing)} row(s) that were tried. "
                f"Cannot read {first:.300}: No such file. {_advice([*map(Path, missing)], self.locator.folder)}"
            )

    def fetch(self, path: str) -> str | EncodedImage:
        if path.startswith("hf://"):
            return _download(path)
        if ADDRESS.match(path):
            raise UnreadableImageError(_about_address(path))
        if os.path.exists(path) and not is_file(path):  # noqa: PTH110 (as in is_file)
            raise UnreadableImageError(f"Cannot read {path}: it is a folder, a pipe or a device.")
        return path


def _file_in(cell: Any) -> str:
    """What the cell says of its file. Empty where it holds the image itself, or nothing."""
    if isinstance(cell, dict):
        return "" if cell.get("bytes") else cell_text(cell.get("path"))
    return cell_text(cell) if isinstance(cell, str | int | float | os.PathLike) else ""


def _download(address: str) -> str:
    """Into the Hub's cache, so that each pass over the images does not fetch them again."""
    from huggingface_hub import HfFileSystem, hf_hub_download

    try:
        file: Any = HfFileSystem().resolve_path(address)
        return hf_hub_download(file.repo_id, file.path_in_repo, repo_type=file.repo_type, revision=file.revision)
    except Exception as error:  # the kind depends on the HTTP client
        raise UnreadableImageError(f"Cannot read {address} from the Hub: {str(error).rstrip('.')}.") from error


def _about_address(address: str) -> str:
    return (
        f"{address:.300} is an address, and images are not downloaded. Download them, and give their folder as "
        "image_folder (--image-folder) and a column with their file names or ids as image_column (--image-column)."
    )


def _advice(missing: Sequence[Path], folder: Path) -> str:
    """Where files of those names lie, if the first does."""
    first = missing[0]
    names = [_loosely(path.stem if is_image(path) else path.name) for path in missing]
    wanted = set(names)
    images = filter(is_image, islice(Walk().files(folder), _SEARCH_LIMIT))
    namesakes = [image for image in images if _loosely(image.stem) in wanted]
    found = next((image for image in namesakes if _loosely(image.stem) == names[0]), None)
    if found is None:
        return (
            f"Paths start at {folder.resolve()}. Give another folder as image_folder (--image-folder), or another "
            "column as image_column (--image-column). Unpack any archive first."
        )
    if first.is_relative_to(folder) and first.name in (found.name, found.stem):
        listed_folders = first.relative_to(folder).parent.parts
        start = found.parents[min(len(listed_folders), len(found.parents) - 1)]
        home = _nearest_with_all(namesakes, start)
        if start.joinpath(*listed_folders) == found.parent and (home == start or not listed_folders):
            return f"There is {found}, so give {home} as image_folder (--image-folder)."
    return f"There is {found}. Write the paths as they are spelled on this computer, starting at {folder.resolve()}."


def _nearest_with_all(images: Sequence[Path], start: Path) -> Path:
    """The nearest folder, from `start` upwards, below which each of the images' names occurs."""

    def names_below(folder: Path) -> set[str]:
        return {image.stem for image in images if image.is_relative_to(folder)}

    names = {image.stem for image in images}
    return next(folder for folder in (start, *start.parents) if names_below(folder) == names)


def _loosely(stem: str) -> str:
    """Without what Windows, macOS and spreadsheets change: case, Unicode form and leading zeros."""
    return unicodedata.normalize("NFC", stem).casefold().lstrip("0")
