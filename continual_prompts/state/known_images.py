"""Which images a model has learned, so that one counts once, and can be taken out again."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.images import scenes
from ..data.labelled import LabelledImages
from ..utils.tensors import Tensors
from .model_state import DATA_DIGEST, ModelState


class Match(NamedTuple):
    """An image that the model has learned."""

    index_given: int  # among the images that were looked for
    position: int  # of the entry that holds it, in the state's `finished`
    row: int  # among that entry's known images
    label: str


def record(images: LabelledImages, class_names: Sequence[str]) -> Tensors:
    """Each image's three hashes, and its label as a place in its task's `class_names`."""
    places = {name: place for place, name in enumerate(class_names)}
    return {
        "hashes": torch.tensor(images.hashes, dtype=torch.int64),
        "pixels": torch.tensor(images.checksums, dtype=torch.int64),
        "perceptual": torch.tensor(scenes.as_array(images.perceptual_hashes)),
        "labels": torch.tensor([places[label] for label in images.labels], dtype=torch.int32),
    }


def matches(images: LabelledImages, state: ModelState) -> list[Match]:
    """Wherever the model holds exactly one of the `images`, under any label. A place is listed for each that fits."""
    by_hash = defaultdict(set)  # a file and its decoded image have different hashes, but the same pixels
    for index, (file_hash, pixel_hash) in enumerate(zip(images.hashes, images.checksums, strict=True)):
        by_hash[file_hash].add(index)
        by_hash[pixel_hash].add(index)
    offered = torch.tensor(list(by_hash), dtype=torch.int64)
    found = []
    for position, entry in enumerate(state.finished):
        if not (known := entry.known):
            continue
        hashes = torch.stack([known["hashes"], known["pixels"]], dim=1)
        for row in torch.isin(hashes, offered).any(dim=1).nonzero().flatten().tolist():
            label = entry.task.class_names[known["labels"][row]]
            indices = {index for one in hashes[row].tolist() for index in by_hash[one]}
            found += [Match(index, position, row, label) for index in sorted(indices)]
    return found


def new_among(images: LabelledImages, state: ModelState, *, or_copies: bool = False) -> list[bool]:
    """For each image, whether this is the first time that it comes under its label, `or_copies` of it do."""
    if _repeats_unrecorded_task(images, state):
        return [False] * len(images)
    found = matches(images, state) + (_copies(images, state, scenes.COPY) if or_copies else [])
    known = {match.index_given for match in found if match.label == images.labels[match.index_given]}
    first_copies: dict[tuple[int, str], int] = {}
    for index, image in enumerate(zip(images.checksums, images.labels, strict=True)):
        first_copies.setdefault(image, index)
    new = set(first_copies.values()) - known
    return [index in new for index in range(len(images))]


def scenes_among(images: LabelledImages, state: ModelState) -> tuple[Tensor, Tensor]:
    """For each image, whether it is the first of its scene, and whether the model has learned that scene."""
    hashes, places = _perceptual_hashes(state)
    labels = [*images.labels, *(label for *_, label in places)]
    checksums = [*images.checksums, *range(len(places))]  # the learned ones are distinct
    numbers = scenes.scene_numbers(
        np.concatenate([scenes.as_array(images.perceptual_hashes), hashes]), checksums, labels
    )
    own, learned = np.split(numbers, [len(images)])
    is_first = torch.zeros(len(images), dtype=torch.bool)
    is_first[np.unique(own, return_index=True)[1]] = True
    under_any_label = [match.index_given for match in matches(images, state) + _copies(images, state, scenes.COPY // 2)]
    is_learned = np.isin(own, [*learned, *own[under_any_label]])
    return is_first, torch.from_numpy(is_learned | _repeats_unrecorded_task(images, state))


def _copies(images: LabelledImages, state: ModelState, within: int) -> list[Match]:
    """The images that alone are like one learned image. Several such are a fixed camera's frames, and no copies."""
    hashes, places = _perceptual_hashes(state)
    originals = scenes.originals(scenes.as_array(images.perceptual_hashes), hashes, within).tolist()
    claims = Counter(originals)
    return [Match(index, *places[one]) for index, one in enumerate(originals) if one >= 0 and claims[one] == 1]


def _perceptual_hashes(state: ModelState) -> tuple[np.ndarray, list[tuple[int, int, str]]]:
    """Those of the learned images, and each one's position, row and label. Formats 1 and 2 kept none."""
    hashes = [scenes.as_array([])]
    places = []
    for position, entry in enumerate(state.finished):
        if "perceptual" in (known := entry.known):
            hashes.append(known["perceptual"].numpy())
            names = entry.task.class_names
            places += [(position, row, names[label]) for row, label in enumerate(known["labels"].tolist())]
    return np.concatenate(hashes), places


def _repeats_unrecorded_task(images: LabelledImages, state: ModelState) -> bool:
    """A task of format 1 has no hashes, but it has one digest of all its images and labels."""
    return any(
        bytes(entry.tensors[DATA_DIGEST].tolist()).hex() == images.digest_of_format_1
        for entry in state.finished
        if not entry.known and DATA_DIGEST in entry.tensors and set(entry.task.class_names) == set(images.class_names)
    )
