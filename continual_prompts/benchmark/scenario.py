"""Data cut into a sequence of tasks."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..data.labelled import LabelledImages
from ..data.names import clean_name, in_natural_order
from ..methods.class_text import readable
from ..utils.settings import refuse_unknown
from .recipe import DataConfig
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
        order = _class_order(data, train.images.class_names, seed)
        prefix = f"{data.name}/" if qualified else ""
        cuts = list(_cut_by_column(data, order, train) if data.task_column else _cut_by_class(data, order))
        names = {name: prefix + name for name in order}
        tasks = {prefix + cut.name: train.images.where(cut.holds(train)).with_classes(names) for cut in cuts}
        taught = {name for task in tasks.values() for name in task.class_names}
        names = {name: full for name, full in names.items() if full in taught}
        test = test.where(label in names for label in test.images.labels)
        test_tasks = torch.full((len(test.images),), -1)
        for index, (cut, task) in enumerate(zip(cuts, tasks.values(), strict=True)):
            own = cut._replace(classes={name.removeprefix(prefix) for name in task.class_names}).holds(test)
            if not any(own):
                raise ValueError(f"The task {cut.name} of {data.name} has no {'test' if task else 'training'} images.")
            test_tasks[torch.tensor(own)] = index
        given = {clean_name(name): text for name, text in data.class_texts.items()}
        refuse_unknown("class", given, train.images.class_names)
        texts = {full: given.get(name, readable(name)) for name, full in names.items() if qualified or name in given}
        return cls(tasks, test.images.with_classes(names), test_tasks, {data.name: list(names.values())}, texts)

    def followed_by(self, other: Self) -> Self:
        later_tasks = other.test_tasks + len(self.tasks) * (other.test_tasks >= 0)
        test = LabelledImages.joined([self.test, other.test])
        test_tasks = torch.cat([self.test_tasks, later_tasks])
        classes = self.classes | other.classes
        texts = self.texts | other.texts
        return type(self)(self.tasks | other.tasks, test, test_tasks, classes, texts)

    def as_one_task(self) -> Self:
        everything = LabelledImages.joined(list(self.tasks.values()))
        return replace(self, tasks={"joint": everything}, test_tasks=torch.zeros_like(self.test_tasks))


class _Cut(NamedTuple):
    name: str
    classes: set[str]
    value: str | None = None  # of the task column

    def holds(self, split: Split) -> list[bool]:
        return [
            label in self.classes and (self.value is None or split.task_values[row] == self.value)
            for row, label in zip(split.images.rows, split.images.labels, strict=True)
        ]


def _class_order(data: DataConfig, listed: Sequence[str], seed: int) -> list[str]:
    order = list(listed)
    if data.class_order == "seeded":
        random.Random(seed).shuffle(order)
    elif data.class_order != "listed":  # a number is a place in the listed order
        if beyond := [one for one in data.class_order if isinstance(one, int) and one not in range(len(listed))]:
            raise ValueError(f"class_order counts from 0 to {len(listed) - 1}, and has {beyond[0]}. Quote names.")
        order = [listed[one] if isinstance(one, int) else clean_name(one) for one in data.class_order]
        refuse_unknown("class", order, listed)
        if len(set(order)) < len(order):
            raise ValueError(f"The class_order of {data.name} names a class twice.")
    if len(order) < (data.classes or 0):
        raise ValueError(f"{data.name} has {len(order)} classes, and the recipe asks for {data.classes}.")
    return order[: data.classes]


def _cut_by_class(data: DataConfig, order: list[str]) -> Iterator[_Cut]:
    first = data.first_task_classes or 0
    count = data.tasks or 1
    if len(order) - first < count - bool(first):
        raise ValueError(f"The {len(order)} classes of {data.name} are too few for the recipe's {count} tasks.")
    rest = np.array_split(np.arange(first, len(order)), count - bool(first))
    for number, places in enumerate([range(first), *rest] if first else rest, start=1):
        yield _Cut(f"task-{number}", {order[place] for place in places})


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
