"""Data cut into a sequence of tasks."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..data.labelled import LabelledImages
from ..data.names import clean_name, in_natural_order
from ..methods.text_prompts import readable
from ..utils.settings import refuse_unknown
from .config import DataConfig
from .splits import Split


@dataclass(frozen=True)
class Scenario:
    tasks: dict[str, LabelledImages]  # the training images, by the task's name
    test: LabelledImages
    test_tasks: Tensor  # each test image's task; -1 where no task has both its class and its domain
    classes: dict[str, list[str]]  # by data set
    texts: dict[str, str]  # of the classes whose names are not their words

    @classmethod
    def of(cls, data: DataConfig, train: Split, test: Split, seed: int, *, qualified: bool) -> Self:
        """`qualified` puts the data set's name before each class's, since two sets may mean different things by one."""
        prefix = f"{data.name}/" if qualified else ""
        full_names = {name: prefix + name for name in _class_order(data, train.images.class_names, seed)}
        texts = _class_texts(data, train.images.class_names, qualified=qualified)
        train, test = (split._replace(images=split.images.with_classes(full_names)) for split in (train, test))
        order = list(full_names.values())
        cuts = _cut_by_column(data, order, train) if data.task_column else _cut_by_class(data, order)

        tasks = {}
        test_tasks = torch.full((len(test.images),), -1)
        for index, (name, classes, value) in enumerate(cuts):
            images = tasks[prefix + name] = train.images.where(train.among(classes, value))
            in_task = test.among(set(images.class_names), value)
            if not any(in_task):
                raise ValueError(f"The task {name} of {data.name} has no {'test' if images else 'training'} images.")
            test_tasks[torch.tensor(in_task)] = index

        taught = {name for images in tasks.values() for name in images.class_names}
        is_taught = test.among(taught)
        return cls(
            tasks=tasks,
            test=test.images.where(is_taught),
            test_tasks=test_tasks[torch.tensor(is_taught)],
            classes={data.name: [name for name in order if name in taught]},
            texts={full: texts[name] for name, full in full_names.items() if full in taught and name in texts},
        )

    def count_test_images(self) -> dict[str, int]:
        """By data set."""
        by_class = Counter(self.test.labels)
        return {dataset: sum(by_class[name] for name in names) for dataset, names in self.classes.items()}

    def followed_by(self, other: Self) -> Self:
        has_task = other.test_tasks >= 0
        later_tasks = other.test_tasks + len(self.tasks) * has_task
        return type(self)(
            tasks=self.tasks | other.tasks,
            test=LabelledImages.joined([self.test, other.test]),
            test_tasks=torch.cat([self.test_tasks, later_tasks]),
            classes=self.classes | other.classes,
            texts=self.texts | other.texts,
        )

    def as_one_task(self) -> Self:
        everything = LabelledImages.joined(list(self.tasks.values()))
        return replace(self, tasks={"joint": everything}, test_tasks=torch.zeros_like(self.test_tasks))


class _Cut(NamedTuple):
    name: str
    classes: set[str]
    value: str | None  # of the task column


def _class_texts(data: DataConfig, listed: Sequence[str], *, qualified: bool) -> dict[str, str]:
    given = {clean_name(name): text for name, text in data.class_texts.items()}
    refuse_unknown("class", given, listed)
    # The data set's name is not among a class's words.
    return {name: readable(name) for name in listed} | given if qualified else given


def _class_order(data: DataConfig, listed: Sequence[str], seed: int) -> list[str]:
    order = list(listed)
    if data.class_order == "seeded":
        random.Random(seed).shuffle(order)
    elif data.class_order != "listed":  # names, or places in the listed order
        for place in data.class_order:
            if isinstance(place, int) and not 0 <= place < len(listed):
                raise ValueError(f"class_order counts from 0 to {len(listed) - 1}, and has {place}. Quote names.")
        order = [listed[one] if isinstance(one, int) else clean_name(one) for one in data.class_order]
        refuse_unknown("class", order, listed)
        if len(set(order)) < len(order):
            raise ValueError(f"The class_order of {data.name} names a class twice.")
    if len(order) < (data.classes or 0):
        raise ValueError(f"{data.name} has {len(order)} classes, and the file asks for {data.classes}.")
    return order[: data.classes]


def _cut_by_class(data: DataConfig, order: list[str]) -> Iterator[_Cut]:
    task_count = data.tasks or 1
    first_size = data.first_task_classes or 0
    even_tasks = task_count - 1 if first_size else task_count  # which share the other classes evenly
    if len(order) - first_size < even_tasks:
        raise ValueError(f"The {len(order)} classes of {data.name} are too few for {task_count} tasks.")
    groups = np.array_split(np.arange(first_size, len(order)), even_tasks)
    if first_size:
        groups.insert(0, np.arange(first_size))
    for number, places in enumerate(groups, start=1):
        yield _Cut(f"task-{number}", {order[place] for place in places}, None)


def _cut_by_column(data: DataConfig, order: list[str], train: Split) -> Iterator[_Cut]:
    present = in_natural_order(train.task_values)
    values = [clean_name(str(value)) for value in data.task_values] or present
    refuse_unknown(f"{data.task_column} value", values, present)
    if len(set(values)) < len(values):
        raise ValueError(f"The task_values of {data.name} name a value twice.")
    spans = data.task_classes or [(0, len(order) - 1)] * len(values)
    for value, (first, last) in zip(values, spans, strict=True):
        if not first <= last < len(order):
            raise ValueError(f"task_classes are [first, last] from 0 to {len(order) - 1}, unlike [{first}, {last}].")
        yield _Cut(value, set(order[first : last + 1]), value)
