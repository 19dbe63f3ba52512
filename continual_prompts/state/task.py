"""Tasks, and the index of their classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..data.names import RETIRED, distinct_classes


@dataclass(frozen=True)
class Task:
    """A task's tensors have a row for each of its `class_names`. Later, two may be merged into one name, or retired."""

    index: int  # among the tasks that have classes
    name: str
    class_names: tuple[str, ...]
    class_ids: Tensor  # of `class_names`, among all the model's classes; -1 for a retired one
    images: int

    @classmethod
    def following(cls, earlier: Sequence["Task"], name: str, class_names: Sequence[str], images: int) -> Self:
        """The task after `earlier`. Its known classes keep their ids, and its new ones take the next."""
        described = [(task.name, task.class_names, task.images) for task in earlier]
        return cls.in_order([*described, (name, class_names, images)])[-1]

    @classmethod
    def in_order(cls, described: Iterable[tuple[str, Sequence[str], int]]) -> list[Self]:
        """The tasks with these names, classes and numbers of images, in the order in which they were learned."""
        tasks = []
        ids = {RETIRED: -1}
        index = 0
        for name, class_names, images in described:
            class_ids = [ids.setdefault(class_name, len(ids) - 1) for class_name in class_names]
            tasks.append(cls(index, name, tuple(class_names), torch.tensor(class_ids, dtype=torch.long), images))
            index += bool(class_names)
        return tasks

    @property
    def live_ids(self) -> Tensor:
        """Each of the task's classes that the model still has, once."""
        return self.class_ids[self.class_ids >= 0].unique()


def classes_of(tasks: Iterable[Task]) -> list[str]:
    return distinct_classes(name for task in tasks for name in task.class_names)


def ids_by_name(class_names: Iterable[str]) -> dict[str, int]:
    return {RETIRED: -1} | {name: index for index, name in enumerate(class_names)}
