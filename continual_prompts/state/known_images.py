"""Which images a model has learned, so that one that is taught again counts once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.labelled import LabelledImages
from ..utils.tensors import Tensors
from .model_state import FinishedTask, ModelState


def record(images: LabelledImages, class_names: Sequence[str]) -> Tensors:
    """Each image's hash, and its label as a place in its task's `class_names`."""
    places = {name: place for place, name in enumerate(class_names)}
    return {
        "hashes": torch.tensor(images.hashes, dtype=torch.int64),
        "labels": torch.tensor([places[label] for label in images.labels], dtype=torch.int32),
    }


def without_retired(known: Tensors, class_ids: Tensor) -> Tensors:
    return {name: column[class_ids[known["labels"]] >= 0] for name, column in known.items()}


def new_among(images: LabelledImages, state: ModelState) -> list[bool]:
    """For each image, whether this is the first time that it comes under its label."""
    if any(_repeats_unrecorded_task(images, finished) for finished in state.finished):
        return [False] * len(images)
    seen: set[tuple[int, str]] = set()
    offered = torch.tensor(images.hashes, dtype=torch.int64)
    for finished in state.finished:
        if known := finished.known_images.get():
            repeated = torch.isin(known["hashes"], offered)
            labels = [finished.task.class_names[place] for place in known["labels"][repeated].tolist()]
            seen.update(zip(known["hashes"][repeated].tolist(), labels, strict=True))
    is_new = []
    for image in zip(images.hashes, images.labels, strict=True):
        is_new.append(image not in seen)
        seen.add(image)
    return is_new


def images_to_train_on(images: LabelledImages, state: ModelState) -> LabelledImages:
    """The new ones. But a method's own head needs all the classes that it was given to compete, if it trains at all."""
    new_images = images.where(new_among(images, state))
    return images if len(new_images) and state.classifier is None else new_images


def _repeats_unrecorded_task(images: LabelledImages, finished: FinishedTask) -> bool:
    """A task of format 1 has no hashes, but it has one digest of all its images and labels."""
    if finished.known_images.get() or set(images.class_names) != set(finished.task.class_names):
        return False
    return bytes(finished.tensors["data_digest"].tolist()).hex() == images.digest
