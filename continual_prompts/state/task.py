"""Tasks, and the index of their classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ..data.names import RETIRED, distinct_classes
from .kinds import Kind


@dataclass(frozen=True, kw_only=True)
class Task:
    """A task, as a method sees it. Its tensors have a row for each of its `class_names`.

    Attributes:
        index: Its place among the tasks that methods see, from 0.
        name: As the user gave it, or "task-1", "task-2" and so on.
        class_names: Its classes. Later, two may be merged into one name, and a retired one becomes "".
        class_ids: The place of each among all the model's classes, or -1 for a retired one.
        images: How many new images it had.
        kind: "task", or "removed" once its classes and images have been taken out.
        date: The day on which it was learned, in UTC, where that is known.

    Example:
        ```python
        head = torch.nn.Linear(width, len(task.class_names))
        ```
    """

    index: int = 0
    name: str
    class_names: tuple[str, ...]
    class_ids: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    images: int
    kind: Kind = "task"
    date: str | None = None

    @classmethod
    def following(cls, earlier: Sequence[Self], name: str, class_names: Sequence[str], images: int) -> Self:
        """The task after `earlier`. Its known classes keep their ids, and its new ones take the next."""
        return cls.numbered([*earlier, cls(name=name, class_names=tuple(class_names), images=images)])[-1]

    @classmethod
    def numbered(cls, tasks: Iterable[Self]) -> list[Self]:
        """The `tasks`, with the `index` and the `class_ids` that follow from their order."""
        numbered = []
        ids = {RETIRED: -1}
        index = 0
        for task in tasks:
            class_ids = [ids.setdefault(class_name, len(ids) - 1) for class_name in task.class_names]
            numbered.append(replace(task, index=index, class_ids=torch.tensor(class_ids, dtype=torch.long)))
            index += task.reaches_methods
        return numbered

    @property
    def reaches_methods(self) -> bool:
        """Examples are the classifier's alone, and a task of only known images has no classes."""
        return self.kind != "examples" and bool(self.class_names)

    @property
    def live_ids(self) -> Tensor:
        """Each of the task's classes that the model still has, once."""
        return self.class_ids[self.class_ids >= 0].unique()


def classes_of(tasks: Iterable[Task]) -> list[str]:
    return distinct_classes(name for task in tasks for name in task.class_names)


def ids_of(names: Iterable[str], class_names: Iterable[str]) -> Tensor:
    """The place of each of the `names` among `class_names`, or -1."""
    ids = {name: index for index, name in enumerate(class_names)}
    return torch.tensor([ids.get(name, -1) for name in names], dtype=torch.long)
