"""Labelled data, with every image checked."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .batches import in_threads, progress_bar
from .images.depth import refuse_faint_classes, warn_of_faint
from .images.frames import SUFFIXES
from .images.inputs import UnreadableImageError
from .images.preprocessing import Preprocessing
from .images.reader import Checked, Reader, decoding_for
from .labelled import LabelledImages
from .names import clean_name, in_natural_order, refuse_lookalikes
from .sources.folders import folder_of, sources_in
from .sources.listing import Listing, list_images
from .sources.splits import TRAINING_SPLITS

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

    `train_task` and `evaluate` call this themselves. Call it first, and hand them the result, to set its options or
    to use the same images several times. The result keeps a small copy of each picture in a temporary file, so that
    the files are not decoded again.

    Args:
        data: One of these:

            - a folder per class, a folder of images with a metadata list, or a folder of Parquet shards;
            - a CSV, TSV or JSON Lines list of files and labels, or a Parquet file;
            - a `datasets.Dataset` or `DatasetDict`, or a Hub data set's name;
            - a pandas `DataFrame`;
            - a list or a torch `Dataset` of `(image, label)` pairs. An image is a path, bytes, a binary file, a PIL
              image or a uint8 array.
        split: The split of a Hub data set, a `DatasetDict`, a folder of shards, or a list with a column of splits.
            Of several names, the first that exists.
        image_column: The column of images, where its name is unusual.
        label_column: The column of labels, where its name is unusual.
        image_folder: Where a list's paths start, if not at the list's own folder.
        skip_unreadable: Leave out unreadable images with a warning, in place of raising an error.

    Returns:
        The images, with their `labels` and `class_names`. It can stand wherever `data` can.

    Raises:
        FileNotFoundError: There is no such file, folder or Hub data set.
        TypeError: `data`, or an image in it, is of none of these kinds.
        ValueError: The layout, a column or a label is ambiguous, or there are no labelled images. Or an image is
            missing, damaged or too large, and `skip_unreadable` is off.

    Example:
        ```python
        images = load_images("photos/spring", skip_unreadable=True)
        print(len(images), images.class_names)
        ContinualTrainer(model).train_task(images)
        ```
    """
    if isinstance(data, LabelledImages):
        return data
    return check_images(list_images(data, split, image_column, label_column, image_folder), skip_unreadable)


def images_for(preprocessing: Preprocessing, data: Any, splits: Sequence[str] | None = None) -> LabelledImages:
    """`load_images`, for a model with this `preprocessing`. Without `splits`, they are to be learned."""
    if isinstance(data, LabelledImages):
        images = data.checked_for(preprocessing)
    else:
        images = check_images(list_images(data, splits or TRAINING_SPLITS), preprocessing=preprocessing)
    if not splits and not preprocessing.pixel_range:
        places = map(images.place, range(len(images)))
        refuse_faint_classes([reader.check(row, preprocessing).faint for reader, row in places], images.labels)
    return images


def unlabelled_images(images: Any, preprocessing: Preprocessing, skip_unreadable: bool = False) -> LabelledImages:
    """From a folder, a list of images and folders, or labelled data. The labels of the result mean nothing."""
    is_path = isinstance(images, str | os.PathLike)
    if is_path and (folder_of(images) or Path(images).suffix.lower() in SUFFIXES):
        images = [images]
    if not isinstance(images, list | tuple | Iterator):
        return images_for(preprocessing, images, TRAINING_SPLITS)
    sources = sources_in(images)
    if not sources:
        raise ValueError("No image was given.")
    return check_images(Listing(sources, ["unlabelled"] * len(sources)), skip_unreadable, preprocessing)


def check_images(
    listing: Listing, skip_unreadable: bool = False, preprocessing: Preprocessing | None = None
) -> LabelledImages:
    """The listed images, once each is known to decode. `preprocessing` is that of the model which will read them."""
    sources, raw_labels, order = listing[:3]
    cleaned = {label: clean_name(label) for label in dict.fromkeys(raw_labels)}
    refuse_lookalikes(cleaned.values())
    reader = Reader(sources)
    readable = _check_all(reader, preprocessing, skip_unreadable)
    if not readable:
        raise ValueError("The data holds no labelled images that can be read.")
    warn_of_faint([checked.faint for checked in readable.values() if checked.faint])
    rows = list(readable)
    checksums = [checked.checksum for checked in readable.values()]
    hashes = [checked.hash for checked in readable.values()]
    perceptual = [checked.perceptual_hash for checked in readable.values()]
    labels = [cleaned[raw_labels[row]] for row in rows]
    position = {cleaned[name]: index for index, name in enumerate(order) if name in cleaned}
    class_names = sorted(in_natural_order(labels), key=lambda name: position.get(name, 0))
    decoding = decoding_for(preprocessing)
    return LabelledImages(
        sources, rows, labels, checksums, hashes, perceptual, class_names, listing.name, decoding, reader
    )


def _check_all(reader: Reader, preprocessing: Preprocessing | None, skip_unreadable: bool) -> dict[int, Checked]:
    """By the row of each readable image."""

    def check(row: int) -> Checked | str:
        try:
            return reader.check(row, preprocessing)
        except UnreadableImageError as error:
            return str(error)  # without the traceback, which holds the image

    rows = range(len(reader.sources))
    readable = {}
    errors = []
    for row, outcome in enumerate(progress_bar(in_threads(check, rows), "checking images", len(rows))):
        if isinstance(outcome, Checked):
            readable[row] = outcome
        else:
            errors.append(outcome)
    if errors and not skip_unreadable:
        more = f" There are {len(errors) - 5} more." if len(errors) > 5 else ""
        raise UnreadableImageError(
            f"{' '.join(errors[:5])}{more} To go on without such images, use --skip-unreadable "
            "or load_images(data, skip_unreadable=True)."
        )
    for error in errors:
        logger.warning("%s Skipped.", error)
    return readable
