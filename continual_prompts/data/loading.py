"""Labelled data, with every image checked."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .images.depth import refuse_faint_classes
from .images.pictures import SUFFIXES, USUAL
from .images.preprocessing import Preprocessing
from .images.reader import check_all, readers_of
from .labelled import LabelledImages
from .names import clean_name, in_natural_order, refuse_lookalikes
from .sources.folders import folder_of, sources_in
from .sources.listing import Listing, list_images
from .sources.splits import TRAINING_SPLITS
from .sources.unlabelled import list_unlabelled

MAX_HEAP = 100_000  # images, whose features are all held at once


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


def images_for(preprocessing: Preprocessing, data: Any, splits: Sequence[str]) -> LabelledImages:
    """`load_images`, for a model with this `preprocessing`."""
    if isinstance(data, LabelledImages):
        return data.checked_for(preprocessing)
    return check_images(list_images(data, splits), preprocessing=preprocessing)


def images_to_learn(preprocessing: Preprocessing, data: Any) -> LabelledImages:
    """The training split. A class that would come out blank is refused."""
    images = images_for(preprocessing, data, TRAINING_SPLITS)
    if not preprocessing.pixel_range:
        faint = [reader.check(images.decoding, preprocessing).faint for reader in images.readers]
        refuse_faint_classes(faint, images.labels)
    return images


def unlabelled_images(images: Any, preprocessing: Preprocessing, skip_unreadable: bool = False) -> LabelledImages:
    """From a folder or a list of images and folders, which give no labels, or else from labelled data."""
    is_path = isinstance(images, str | os.PathLike)
    if is_path and (folder_of(images) or Path(images).suffix.lower() in SUFFIXES):
        images = [images]
    if not isinstance(images, list | tuple | Iterator):
        return images_for(preprocessing, images, TRAINING_SPLITS)
    if not (sources := sources_in(images)):
        raise ValueError("No image was given.")
    decoding = preprocessing.decoding()
    return LabelledImages(check_all(readers_of(sources), decoding, preprocessing, skip_unreadable), decoding=decoding)


def heap_for(preprocessing: Preprocessing, data: Any, *, skip_unreadable: bool = True) -> LabelledImages:
    """Whatever a survey takes, with each image checked. It has no labels."""
    if isinstance(data, LabelledImages):
        return replace(data, labels=(), class_names=()).checked_for(preprocessing)
    if not len(sources := list_unlabelled(data)):
        raise ValueError("No image was given.")
    if len(sources) > MAX_HEAP:
        raise ValueError(f"At most {MAX_HEAP:,} unlabelled images are taken, and these are {len(sources):,}.")
    decoding = preprocessing.decoding()
    return LabelledImages(check_all(readers_of(sources), decoding, preprocessing, skip_unreadable), decoding=decoding)


def check_images(
    listing: Listing, skip_unreadable: bool = False, preprocessing: Preprocessing | None = None
) -> LabelledImages:
    """The listed images, once each is known to decode. `preprocessing` is that of the model which will read them."""
    cleaned = {label: clean_name(label) for label in dict.fromkeys(listing.labels)}
    refuse_lookalikes(cleaned.values())
    decoding = preprocessing.decoding() if preprocessing else USUAL
    readers = check_all(readers_of(listing.sources), decoding, preprocessing, skip_unreadable)
    labels = [cleaned[listing.labels[reader.row]] for reader in readers]
    position = {cleaned[name]: index for index, name in enumerate(listing.class_order) if name in cleaned}
    class_names = sorted(in_natural_order(labels), key=lambda name: position.get(name, 0))
    return LabelledImages(readers, labels, class_names, listing.name, decoding)
