"""Images that a user points to, and how we point back to one."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .images.frames import SUFFIXES
from .images.pictures import EncodedImage, ImageSource
from .images.preprocessing import Preprocessing
from .labelled import LabelledImages
from .loading import check_images, images_for
from .sources.folders import find_images
from .sources.listing import TRAINING_SPLITS, Listing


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


def file_of(images: LabelledImages, index: int) -> str:
    """The image's file, or its place in the data if it has none."""
    source = images.image(index)
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, EncodedImage):
        return source.name
    return str(getattr(source, "filename", "") or f"image {images.rows[index]}")


def sources_in(items: Iterable[Any]) -> list[ImageSource]:
    """From images, folders of them, and pairs of an image and its label."""
    sources: list[ImageSource] = []
    for item in items:
        image = item[0] if type(item) is tuple else item
        if not (folder := folder_of(image)):
            sources.append(image)
        elif files := find_images(folder):
            sources += files
        else:
            raise ValueError(f"{folder} holds no images.")
    return sources


def folder_of(item: Any) -> Path | None:
    """The folder that `item` names, if any."""
    path = Path(item).expanduser() if isinstance(item, str | os.PathLike) else None
    return path if path and os.path.isdir(path) else None  # noqa: PTH112, since is_dir raises on long base64 text
