"""A data set's training and test images."""

import logging
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.labelled import LabelledImages
from ..data.loading import load_images
from ..data.names import refuse_lookalikes
from ..data.sources.listing import read_column, splits_within
from ..data.sources.lists import PLAIN_SUFFIXES
from ..data.sources.splits import ALL_ROWS, EVALUATION_SPLITS, TRAINING_SPLITS, matching_splits
from ..data.sources.tables import Columns
from .config import DataConfig

logger = logging.getLogger(__name__)

_LAYOUTS = ("{}/", *("{}" + suffix for suffix in PLAIN_SUFFIXES))


class Split(NamedTuple):
    images: LabelledImages
    task_values: Sequence[str]  # of the task column, for each of `images.sources`; empty without one

    def among(self, classes: set[str], task_value: str | None = None) -> list[bool]:
        """Whether each image is of one of the classes and, if one is given, has this value in the task column."""
        return [
            label in classes and (task_value is None or self.task_values[row] == task_value)
            for row, label in zip(self.images.rows, self.images.labels, strict=True)
        ]


def load_splits(data: DataConfig) -> tuple[Split, Split]:
    """The training and the test split."""
    if data.test_share is None:
        return _load_given_splits(data)
    root = Path(data.source).expanduser()
    if _find(root, TRAINING_SPLITS) and _find(root, EVALUATION_SPLITS):
        raise ValueError(f"{data.source} has a test split of its own. Take test_share out of the file.")
    images, values = _load(data, data.source, (ALL_ROWS, *TRAINING_SPLITS, *EVALUATION_SPLITS))
    for_test = _draw_test_images(images.labels, data.test_share)
    return Split(images.where(~for_test), values), Split(images.where(for_test), values)


def _load_given_splits(data: DataConfig) -> tuple[Split, Split]:
    train, test = (_load(data, _locate(data, names), names) for names in (TRAINING_SPLITS, EVALUATION_SPLITS))
    refuse_lookalikes([*train.images.class_names, *test.images.class_names])
    untaught = sorted(set(test.images.class_names) - set(train.images.class_names))
    if untaught:
        logger.warning("Leaving out %d class(es) without training images, such as %r.", len(untaught), untaught[0])
    return train, test


def _locate(data: DataConfig, names: Sequence[str]) -> str:
    root = Path(data.source).expanduser()
    if not root.exists():
        return data.source  # a Hub name, or a mistake that loading will name
    if path := _find(root, names):
        return str(path)
    within = splits_within(root, Columns(data.image_column, data.label_column))
    if len(within) > 1 and matching_splits(names, within):
        return data.source
    options = ", ".join(layout.format(names[0]) for layout in _LAYOUTS)
    raise FileNotFoundError(f"{root} holds none of {options}. For data that comes without splits, set test_share.")


def _find(root: Path, names: Sequence[str]) -> Path | None:
    paths = (root / layout.format(name) for name in names for layout in _LAYOUTS)
    return next(filter(Path.exists, paths), None)


def _load(data: DataConfig, source: str, names: Sequence[str]) -> Split:
    values = []
    if data.task_column:
        values = read_column(source, data.task_column, names, data.image_column, data.image_folder, data.label_column)
    if "" in values:
        raise ValueError(f"{values.count('')} image(s) of {source} have no {data.task_column!r}, and so no task.")
    images = load_images(
        source,
        split=names,
        image_column=data.image_column,
        label_column=data.label_column,
        image_folder=data.image_folder,
        skip_unreadable=data.skip_unreadable,
    )
    return Split(images, values)


def _draw_test_images(labels: Sequence[str], share: float) -> np.ndarray:
    """The same share of each class, and the same images for every seed. Each class keeps one to train on."""
    by_class = defaultdict(list)
    rng = random.Random(0)
    for index, label in enumerate(labels):
        by_class[label].append(index)
    drawn = np.zeros(len(labels), bool)
    for indices in by_class.values():
        count = min(len(indices) - 1, round(share * len(indices)))
        drawn[rng.sample(indices, count)] = True
    return drawn
