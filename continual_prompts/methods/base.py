"""What a method is: a way to make a learner for a task, to keep its result, and to classify with all results."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from ..backbones import Backbone
from ..backbones.lora import has_adapter
from ..data.passes import TaskData
from .cache import FeatureCache
from .config import MethodConfig, Recipe

Tensors = dict[str, Tensor]
Config = TypeVar("Config", bound=MethodConfig)


@dataclass(frozen=True)
class Task:
    index: int
    name: str
    class_names: tuple[str, ...]
    class_ids: Tensor  # of `class_names`, among all the model's classes
    images: int

    @classmethod
    def following(cls, earlier: Sequence["Task"], name: str, class_names: Sequence[str], images: int) -> Self:
        """The task after `earlier`. Its known classes keep their ids, and its new ones take the next."""
        every_name = dict.fromkeys([*(known for task in earlier for known in task.class_names), *class_names])
        ids = {class_name: index for index, class_name in enumerate(every_name)}
        return cls(len(earlier), name, tuple(class_names), torch.tensor([ids[one] for one in class_names]), images)


class Batch(NamedTuple):
    pixel_values: Tensor | None  # None if the learner needs only the queries
    labels: Tensor | None  # indices into the task's own classes; None if only logits are wanted
    queries: Tensor | None = None  # the images' cached queries, where the caller has them


class Learner(nn.Module, ABC):
    """Holds everything that trains during one task, and exists only that long."""

    reads_pixels: ClassVar[bool] = True  # False: unaugmented queries will do in their place

    @abstractmethod
    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        """Logits over the task's classes, and named losses that are means over the batch, already weighted."""

    def set_progress(self, share: float) -> None:
        """Called before each step, with the share of the task's steps that is done."""


class TensorGroup(nn.Module):
    """Named tensors that move between devices with the model, and never change."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.detach().to(device))

    def __getitem__(self, name: str) -> Tensor:
        return self.get_buffer(name)

    def as_dict(self) -> Tensors:
        return dict(self.named_buffers(remove_duplicate=False))


class Knowledge(NamedTuple):
    """All that a method has learned. Tensors are replaced, never changed, so going back is keeping the old one."""

    tasks: tuple[Task, ...]
    task_tensors: tuple[Tensors, ...]
    shared: Tensors
    memory: Tensors


class Method(nn.Module, ABC, Generic[Config]):
    """Base of all methods. What they learn is kept in three places, each saved as a file of its own kind.

    Attributes:
        task_tensors: For each task, what `end_task` returned.
        shared: What predicting needs and later tasks change. Set it through `share`.
        memory: What only further learning needs. It stays on the CPU.
    """

    shared: TensorGroup

    default_base: ClassVar[str] = "facebook/dinov2-small"
    reads_text: ClassVar[bool] = False
    reads_queries: ClassVar[bool] = True  # whether `begin_task` and `end_task` use `data.queries`
    prompts_images: ClassVar[bool] = False  # whether `encode` depends on the task

    def __init__(self, config: Config, backbone: Backbone) -> None:
        super().__init__()
        self.config, self.backbone = config, backbone
        if config.lora_rank and has_adapter(backbone.image):
            raise ValueError("The base model has an adapter already. Call its merge_and_unload(), or set lora_rank=0.")
        self.cache: FeatureCache | None = None
        self.restore(Knowledge((), (), {}, {}))

    @property
    def recipe(self) -> Recipe:
        return Recipe()

    def trains_lora(self, task: Task) -> bool:
        """Only the first task may, and only if it has classes to tell apart."""
        return bool(self.config.lora_rank) and task.index == 0 and len(task.class_names) > 1

    def check_task(self, task: Task) -> None:
        """Raise a `ValueError` if the task cannot be learned. No image has been encoded yet."""

    @abstractmethod
    def begin_task(self, task: Task, data: TaskData) -> Learner | None:
        """The task's learner, or None if there is nothing to train. `task` is already the last of `self.tasks`."""

    @abstractmethod
    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        """The tensors to keep for this task. This may also call `share`, and put new tensors into `memory`."""

    @abstractmethod
    def classify(self, pixel_values: Tensor) -> Tensors:
        """The method's own classifier: "logits" [images, all classes], and any partial classifiers by name."""

    def encode(self, pixel_values: Tensor, tasks: Tensor | None) -> Tensor:
        """Each image's feature under the prompt of its entry in `tasks`, or with no prompt."""
        return self.backbone.image(pixel_values)

    def reconsider(self, queries: Tensor, logits: Tensor) -> Tensor:
        """A second opinion on images of which the statistics are unsure, if the method has one."""
        return logits

    def features(self, pixel_values: Tensor, tasks: Tensor | None = None) -> Tensor:
        """`encode`, for classifiers: evaluation reuses these features from one task to the next."""
        return self.cache.fetch(self.encode, pixel_values, tasks) if self.cache else self.encode(pixel_values, tasks)

    def share(self, tensors: Mapping[str, Tensor]) -> None:
        self.shared = TensorGroup({**self.shared.as_dict(), **tensors}, self.backbone.device)

    @property
    def class_names(self) -> list[str]:
        return list(dict.fromkeys(name for task in self.tasks for name in task.class_names))

    def stacked(self, name: str) -> Tensor:
        """The tensors called `name` of all finished tasks, joined along their first dimension."""
        return torch.cat([tensors.get_buffer(name) for tensors in self.task_tensors])

    def stacked_class_ids(self) -> Tensor:
        """Every task's classes in turn. A class that returned appears more than once."""
        return torch.cat([task.class_ids for task in self.tasks]).to(self.backbone.device)

    def latest_entries(self) -> Tensor:
        """For each class, its last place in `stacked_class_ids`."""
        ids = self.stacked_class_ids()
        places = torch.arange(len(ids), device=ids.device)
        return ids.new_zeros(len(self.class_names)).scatter_reduce(0, ids, places, "amax")

    def best_by_class(self, scores: Tensor) -> Tensor:
        """[images, every task's classes in turn] -> [images, classes]: a class that returned scores by its best."""
        lowest = scores.new_full((len(scores), len(self.class_names)), -torch.inf)
        return lowest.scatter_reduce(1, self.stacked_class_ids().expand_as(scores), scores, "amax")

    def snapshot(self) -> Knowledge:
        task_tensors = tuple(dict(group.named_buffers(remove_duplicate=False)) for group in self.task_tensors)
        return Knowledge(tuple(self.tasks), task_tensors, self.shared.as_dict(), dict(self.memory))

    def restore(self, knowledge: Knowledge) -> None:
        device = self.backbone.device
        self.tasks = list(knowledge.tasks)
        self.task_tensors = nn.ModuleList(TensorGroup(tensors, device) for tensors in knowledge.task_tensors)
        self.shared = TensorGroup(knowledge.shared, device)
        self.memory = dict(knowledge.memory)
        self.backbone.freeze_lora(knowledge.task_tensors[0] if knowledge.task_tensors else {})
