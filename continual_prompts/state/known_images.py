"""Which images a model has learned, so that one counts once, and can be taken out again."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.labelled import LabelledImages
from ..utils.tensors import Tensors
from .model_state import DATA_DIGEST, FinishedTask, ModelState


class Match(NamedTuple):
    """An image that the model has learned."""

    index_given: int  # among the images that were looked for
    position: int  # of the entry that holds it, in the state's `finished`
    row: int  # among that entry's known images
    label: str


def record(images: LabelledImages, class_names: Sequence[str]) -> Tensors:
    """The hashes of each image's file and pixels, and its label as a place in its task's `class_names`."""
    places = {name: place for place, name in enumerate(class_names)}
    return {
        "hashes": torch.tensor(images.hashes, dtype=torch.int64),
        "pixels": torch.tensor(images.checksums, dtype=torch.int64),
        "labels": torch.tensor([places[label] for label in images.labels], dtype=torch.int32),
    }


def where(known: Tensors, keep: Tensor) -> Tensors:
    return {name: column[keep] for name, column in known.items()}


def without_retired(known: Tensors, class_ids: Tensor) -> Tensors:
    return known and where(known, class_ids[known["labels"]] >= 0)


def matches(images: LabelledImages, state: ModelState) -> list[Match]:
    """Wherever the model holds one of the `images`, under any label. Each place is listed for each image that fits."""
    by_hash = defaultdict(set)  # a file and its decoded image have different hashes, but the same pixels
    for index, (file_hash, pixel_hash) in enumerate(zip(images.hashes, images.checksums, strict=True)):
        by_hash[file_hash].add(index)
        by_hash[pixel_hash].add(index)
    offered = torch.tensor(list(by_hash), dtype=torch.int64)
    found = []
    for position, entry in enumerate(state.finished):
        if not (known := entry.known_images.get()):
            continue
        hashes = torch.stack([known["hashes"], known["pixels"]], dim=1)
        for row in torch.isin(hashes, offered).any(dim=1).nonzero().flatten().tolist():
            label = entry.task.class_names[known["labels"][row]]
            indices = {index for one in hashes[row].tolist() for index in by_hash[one]}
            found += [Match(index, position, row, label) for index in sorted(indices)]
    return found


def new_among(images: LabelledImages, state: ModelState) -> list[bool]:
    """For each image, whether this is the first time that it comes under its label."""
    if any(_repeats_unrecorded_task(images, finished) for finished in state.finished):
        return [False] * len(images)
    known = {match.index_given for match in matches(images, state) if match.label == images.labels[match.index_given]}
    first_copies: dict[tuple[int, str], int] = {}
    for index, image in enumerate(zip(images.checksums, images.labels, strict=True)):
        first_copies.setdefault(image, index)
    new = set(first_copies.values()) - known
    return [index in new for index in range(len(images))]


def learned_among(images: LabelledImages, state: ModelState) -> list[bool]:
    """For each image, whether the model has learned it, under whatever label."""
    is_whole_task = any(_repeats_unrecorded_task(images, finished) for finished in state.finished)
    learned = {match.index_given for match in matches(images, state)}
    return [is_whole_task or index in learned for index in range(len(images))]


def images_to_train_on(images: LabelledImages, state: ModelState) -> LabelledImages:
    """The new ones. But a method's own head needs all the classes that it was given to compete, if it trains at all."""
    new_images = images.where(new_among(images, state))
    return images if len(new_images) and state.classifier is None else new_images


def _repeats_unrecorded_task(images: LabelledImages, finished: FinishedTask) -> bool:
    """A task of format 1 has no hashes, but it has one digest of all its images and labels."""
    if finished.known_images.get() or DATA_DIGEST not in finished.tensors:
        return False
    if set(images.class_names) != set(finished.task.class_names):
        return False
    return bytes(finished.tensors[DATA_DIGEST].tolist()).hex() == images.digest_of_format_1
