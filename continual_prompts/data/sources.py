"""Labelled data, with every image checked."""

import logging
import os
import zlib
from collections.abc import Sequence
from typing import Any

from . import frames
from .batches import in_threads, progress_bar
from .hashes import content_hash
from .images import ImageSource, UnreadableImageError
from .labelled import LabelledImages
from .listing import TRAINING_SPLITS, Listing, list_images
from .names import clean_name, in_natural_order, refuse_lookalikes
from .preprocessing import Preprocessing

logger = logging.getLogger(__name__)


def load_images(
    data: Any,
    *,
    split: str | Sequence[str] = TRAINING_SPLITS,
    image_column: str | None = None,
    label_column: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
    skip_unreadable: bool = False,
) -> LabelledImages:
    """Read labelled images or clips, and check that each one decodes.

    `train_task` and `evaluate` call this themselves. Call it first, and hand them the result, to set its options.

    Args:
        data: A folder per class, a `datasets.Dataset` or `DatasetDict`, a Hub data set's name, a Parquet file,
            or a CSV or JSON Lines list of files and labels.
        split: The split of a Hub data set or `DatasetDict`. Of several names, the first that exists.
        image_column: The column of images, where its name is unusual. Likewise `label_column`.
        image_folder: Where a list's paths start, if not at the list's own folder.
        skip_unreadable: Leave out unreadable images with a warning, in place of raising an error.
    """
    if isinstance(data, LabelledImages):
        return data
    return check_images(list_images(data, split, image_column, label_column, image_folder), skip_unreadable)


def images_for(preprocessing: Preprocessing, data: Any, splits: Sequence[str] = TRAINING_SPLITS) -> LabelledImages:
    """`load_images`, for a model with this `preprocessing`."""
    if isinstance(data, LabelledImages):
        return data
    return check_images(list_images(data, splits), preprocessing=preprocessing)


def check_images(
    listing: Listing, skip_unreadable: bool = False, preprocessing: Preprocessing | None = None
) -> LabelledImages:
    """The listed images, once each is known to decode. `preprocessing` is that of the model which will read them."""
    sources, raw_labels, order = listing[:3]
    cleaned = {label: clean_name(label) for label in dict.fromkeys(raw_labels)}
    refuse_lookalikes(cleaned.values())
    readable = _decode_all(sources, skip_unreadable)
    if not readable:
        raise ValueError("The data holds no labelled images that can be read.")
    rows, checksums, hashes = map(list, zip(*readable, strict=True))
    labels = [cleaned[raw_labels[row]] for row in rows]
    position = {cleaned[name]: index for index, name in enumerate(order) if name in cleaned}
    class_names = sorted(in_natural_order(labels), key=lambda name: position.get(name, 0))
    return LabelledImages(sources, rows, labels, checksums, hashes, class_names, listing.name)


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
