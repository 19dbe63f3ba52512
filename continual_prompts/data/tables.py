"""Images in a `datasets.Dataset`: in memory, in Parquet or on the Hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
from datasets.utils.file_utils import xopen

from ..utils.settings import refuse_unknown
from .clips import names_a_clip
from .columns import CLIP_COLUMNS, Columns, label_text
from .images import EncodedImage, ImageSource, UnreadableImageError

_MEDIA = (datasets.Image, datasets.Video)


class ImageColumn(Sequence[ImageSource]):
    """Reads one row at a time, so that the images stay on disk."""

    def __init__(self, dataset: datasets.Dataset, column: str, root: Path) -> None:
        self.rows = dataset.select_columns(column)
        self.column = column
        self.root = root
        feature = dataset.features[column]
        self.holds_clips = isinstance(feature, datasets.Video) or column.casefold() in CLIP_COLUMNS
        if isinstance(feature, _MEDIA):
            self.rows = self.rows.cast_column(column, type(feature)(decode=False))
        elif not isinstance(feature, datasets.Value | dict):
            raise ValueError(f"The column {column!r} must hold Image or Video values, paths or bytes, not {feature}.")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        cell = self.rows[index][self.column]
        if not isinstance(cell, dict):
            cell = {"path" if isinstance(cell, str) else "bytes": cell}
        content = cell.get("bytes") or b""
        path = cell.get("path") or ""
        is_clip = self.holds_clips or names_a_clip(path.partition("::")[0])
        if content or not path:
            return EncodedImage(f"row {index} of the data set", content, is_clip)
        if path.startswith("zip://"):  # as datasets refers to a file in an archive: zip://FILE::ARCHIVE
            try:
                with xopen(path, "rb") as file:
                    return EncodedImage(path, file.read(), is_clip)
            except (OSError, KeyError) as error:
                raise UnreadableImageError(f"Cannot read {path}: {error}.") from error
        return self.root / path.replace("\\", "/")


def open_dataset(source: Any, splits: Sequence[str]) -> datasets.Dataset:
    """A Parquet file, a Hub name, a `DatasetDict` or a `Dataset` as a `Dataset`: the first of `splits` that it has."""
    if isinstance(source, Path):
        try:
            return datasets.Dataset.from_parquet(re.sub(r"([*?[])", r"[\1]", str(source)))  # it takes a glob
        except (ValueError, datasets.exceptions.DatasetGenerationError) as error:
            raise ValueError(f"Cannot read {source} as Parquet: {error.__cause__ or error}") from error
    if isinstance(source, str):
        try:
            source = datasets.load_dataset(source)
        except Exception as error:  # the kind depends on the HTTP client, and on the version of datasets
            raise FileNotFoundError(
                f"{source} is no file or folder, and did not load as a data set from the Hub: {error}"
            ) from error
    if isinstance(source, datasets.DatasetDict):
        split = next((split for split in splits if split in source), splits[0])
        refuse_unknown("split", [split], list(source))
        source = source[split]
    if not isinstance(source, datasets.Dataset):
        raise TypeError(f"Data is a path, a Hub name or a datasets.Dataset, not {type(source).__name__}.")
    return source.with_format(None)


def read_dataset(dataset: datasets.Dataset, columns: Columns, root: Path) -> tuple[ImageColumn, list[str], list[str]]:
    """The images, their labels, and the order of classes if a `ClassLabel` gives one."""

    def pick(role: str, feature_type: type | tuple[type, ...]) -> str:
        typed = [name for name, feature in dataset.features.items() if isinstance(feature, feature_type)]
        return columns.pick(role, dataset.column_names, "the data set", typed)

    images = ImageColumn(dataset, pick("image", _MEDIA), root)
    label = pick("label", datasets.ClassLabel)
    values = dataset.select_columns(label)[:][label]
    names = getattr(dataset.features[label], "names", [])
    if names:
        by_id = dict(enumerate(names))  # -1 marks an unlabelled row
        values = [by_id.get(value) for value in values]
    return images, [label_text(value, f"Row {row} of the data set") for row, value in enumerate(values)], names
