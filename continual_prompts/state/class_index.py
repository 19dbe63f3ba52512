"""Tasks keep a row for each of their classes. Joined over the tasks, these rows need an index."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..utils.devices import send
from .task import Task


class ClassIndex(NamedTuple):
    """Of the rows of `tasks` in turn. A class that returned has several rows. Results are on `device`."""

    tasks: Sequence[Task]
    class_names: Sequence[str]
    device: torch.device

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
