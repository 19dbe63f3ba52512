"""Tasks, and the index of their classes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..data.names import RETIRED, distinct_classes
from ..utils.devices import send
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


class ClassIndex(NamedTuple):
    """Of the rows that `tasks` keep for their classes, in turn. A class that returned has several."""

    tasks: Sequence[Task]
    class_names: Sequence[str]
    device: torch.device  # of the results

    def class_ids(self) -> Tensor:
        """Each row's class, or -1 for a retired one."""
        return send(torch.cat([task.class_ids for task in self.tasks]), self.device)

    def task_ids(self) -> Tensor:
        """Each row's task."""
        return send(torch.repeat_interleave(torch.tensor([len(task.class_names) for task in self.tasks])), self.device)

    def latest_rows(self) -> Tensor:
        """Each class's last row, or -1 if it has only examples."""
        names = (name for task in self.tasks for name in task.class_names)
        return self._by_class({name: row for row, name in enumerate(names)}, otherwise=-1)

    def latest_tasks(self) -> Tensor:
        """For each class, the last task that taught it, or the first task if it has only examples."""
        return self._by_class({name: task.index for task in self.tasks for name in task.class_names}, otherwise=0)

    def rows_besides(self, task: Task) -> list[int]:
        """The last row of each class that `task` does not teach."""
        own = set(task.class_ids.tolist())
        return [row for class_id, row in enumerate(self.latest_rows().tolist()) if class_id not in own and row >= 0]

    def _by_class(self, numbers: Mapping[str, int], otherwise: int) -> Tensor:
        by_class = [numbers.get(name, otherwise) for name in self.class_names]
        return send(torch.tensor(by_class, dtype=torch.long), self.device)


def classes_of(tasks: Iterable[Task]) -> list[str]:
    return distinct_classes(name for task in tasks for name in task.class_names)


def ids_of(names: Iterable[str], class_names: Iterable[str]) -> Tensor:
    """The place of each of the `names` among `class_names`, or -1."""
    ids = {name: index for index, name in enumerate(class_names)}
    return torch.tensor([ids.get(name, -1) for name in names], dtype=torch.long)
