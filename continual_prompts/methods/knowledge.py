"""What a method has learned: tasks, their classes, and tensors that never change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ..data.names import RETIRED, distinct_classes

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Task:
    """A task's tensors have a row for each of its `class_names`. Later, two may be merged into one name, or retired."""

    index: int
    name: str
    class_names: tuple[str, ...]
    class_ids: Tensor  # of `class_names`, among all the model's classes; -1 for a retired one
    images: int

    @classmethod
    def following(cls, earlier: Sequence["Task"], name: str, class_names: Sequence[str], images: int) -> Self:
        """The task after `earlier`. Its known classes keep their ids, and its new ones take the next."""
        ids = ids_by_name(distinct_classes([*classes_of(earlier), *class_names]))
        return cls(len(earlier), name, tuple(class_names), torch.tensor([ids[one] for one in class_names]), images)

    @property
    def live_ids(self) -> Tensor:
        """Each of the task's classes that the model still has, once."""
        return self.class_ids[self.class_ids >= 0].unique()


class Knowledge(NamedTuple):
    """All that a method has learned. Tensors are replaced, never changed, so going back is keeping the old one."""

    tasks: tuple[Task, ...]
    task_tensors: tuple[Tensors, ...]
    shared: Tensors
    memory: Tensors


class TensorGroup(nn.Module):
    """Named tensors that move between devices with the model."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().to(device))

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    def as_dict(self) -> Tensors:
        return dict(self.named_buffers(remove_duplicate=False))


def classes_of(tasks: Iterable[Task]) -> list[str]:
    return distinct_classes(name for task in tasks for name in task.class_names)


def ids_by_name(class_names: Iterable[str]) -> dict[str, int]:
    return {RETIRED: -1} | {name: index for index, name in enumerate(class_names)}
