"""Every kind of labelled data, read into one form."""

import logging
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import frames, lists
from .batches import in_threads, progress_bar
from .columns import Columns
from .folders import read_class_folders
from .hashes import content_hash
from .images import ImageSource, UnreadableImageError
from .labelled import LabelledImages
from .names import clean_name, in_natural_order, refuse_lookalikes

logger = logging.getLogger(__name__)

TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("test", "validation", "valid", "val")


def load_images(
    data: Any,
    *,
    split: str | Sequence[str] = TRAINING_SPLITS,
    image_column: str | None = None,
    label_column: str | None = None,
    skip_unreadable: bool = False,
) -> LabelledImages:
    """Read labelled images or clips, and check that each one decodes.

    `train_task` and `evaluate` call this themselves. Call it first, and hand them the result, to set its options.

    Args:
        data: A folder per class, a `datasets.Dataset` or `DatasetDict`, a Hub data set's name, a Parquet file,
            or a CSV or JSON Lines list of files and labels.
        split: The split of a Hub data set or `DatasetDict`. Of several names, the first that exists.
        image_column: The column of images, where its name is unusual. Likewise `label_column`.
        skip_unreadable: Leave out unreadable images with a warning, in place of raising an error.
    """
    if isinstance(data, LabelledImages):
        return data
    splits = [split] if isinstance(split, str) else split
    sources, raw_labels, order = _read(data, Columns(image_column, label_column), splits)
    cleaned = {label: clean_name(label) for label in dict.fromkeys(raw_labels)}
    refuse_lookalikes(cleaned.values())
    readable = _decode_all(sources, skip_unreadable)
    if not readable:
        raise ValueError(f"{data if isinstance(data, str | os.PathLike) else 'The data set'} holds no labelled images.")
    rows, checksums, hashes = map(list, zip(*readable, strict=True))
    labels = [cleaned[raw_labels[row]] for row in rows]
    position = {cleaned[name]: index for index, name in enumerate(order) if name in cleaned}
    class_names = sorted(in_natural_order(labels), key=lambda name: position.get(name, 0))
    return LabelledImages(sources, rows, labels, checksums, hashes, class_names)


def read_column(data: Any, column: str, split: Sequence[str], image_column: str | None) -> list[str]:
    """A further column of a list or a data set, such as a year: its value for each of the `sources`."""
    if isinstance(data, str | os.PathLike) and Path(data).is_dir():
        raise ValueError(f"{data} is a folder per class, which has no column {column!r}. Use a list or a data set.")
    return [clean_name(value) for value in _read(data, Columns(image_column, column), split)[1]]


def _read(data: Any, columns: Columns, splits: Sequence[str]) -> tuple[Sequence[ImageSource], list[str], list[str]]:
    root = Path()
    if isinstance(data, str | os.PathLike) and not _is_hub_name(data):
        data = Path(data).expanduser()
        root = data.parent
        if not data.exists():
            raise FileNotFoundError(f"There is no file or folder {data}.")
        if data.is_dir():
            return *read_class_folders(data), []
        if data.suffix.lower() in lists.SUFFIXES:
            return *lists.read_list(data, columns), []
        if data.suffix.lower() != ".parquet":
            raise ValueError(f"{data} is not a folder per class, nor a .csv, .tsv, .jsonl or .parquet file.")
    from .tables import open_dataset, read_dataset  # importing datasets takes a second, which folders need not pay

    return read_dataset(open_dataset(data, splits), columns, root)


def _is_hub_name(data: str | os.PathLike[str]) -> bool:
    """Whether `data` reads "owner/name" and cannot be a mistyped path."""
    return (
        isinstance(data, str)
        and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) is not None
        and not Path(data).parent.exists()
        and not data.lower().endswith((*lists.SUFFIXES, *frames.SUFFIXES, ".parquet"))
    )


def _decode_all(sources: Sequence[ImageSource], skip_unreadable: bool) -> list[tuple[int, int, int]]:
    """The row of each readable image, the checksum of its pixels, and the hash of its content."""

    def decode(row: int) -> tuple[int, int, int] | UnreadableImageError:
        try:
            source = sources[row]
            decoded = frames.load_frames(source)
        except UnreadableImageError as error:
            return UnreadableImageError(str(error))  # without the traceback, which holds the image
        return row, zlib.crc32(b"".join(frame.tobytes() for frame in decoded)), content_hash(source, decoded)

    readable = []
    errors = []
    for outcome in progress_bar(in_threads(decode, range(len(sources))), "checking images", len(sources)):
        if isinstance(outcome, UnreadableImageError):
            errors.append(str(outcome))
        else:
            readable.append(outcome)
    if errors and not skip_unreadable:
        more = f" There are {len(errors) - 5} more." if len(errors) > 5 else ""
        raise UnreadableImageError(
            f"{' '.join(errors[:5])}{more} To go on without such images, use --skip-unreadable "
            "or load_images(data, skip_unreadable=True)."
        )
    for error in errors:
        logger.warning("%s Skipped.", error)
    return readable
