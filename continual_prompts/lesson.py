"""One task, from `begin_task` to `end_task`."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .data.labelled import LabelledImages
from .data.names import clean_name, refuse_lookalikes
from .data.passes import TaskData
from .data.preprocessing import Preprocessing
from .methods.base import Batch, Learner, Method
from .methods.knowledge import Task, Tensors
from .methods.statistics_classifier import StatisticsClassifier
from .processes import Processes


class Lesson(nn.Module):
    """Holds a task's trainable parameters and nothing frozen, so it is all that Accelerate has to wrap."""

    def __init__(
        self,
        method: Method[Any],
        statistics: StatisticsClassifier | None,
        preprocessing: Preprocessing,
        images: LabelledImages,
        name: str | None,
        processes: Processes,
    ) -> None:
        super().__init__()
        self._method = [method]  # in a list, which keeps it from becoming a submodule
        self.statistics, self.before = statistics, method.snapshot()
        self.task = _plan_task(method, images, name)
        method.check_task(self.task)
        with self._undone_on_error():
            method.tasks.append(self.task)
            self.data = TaskData(images, self._labels(images), preprocessing, method.backbone.device, processes)
            self._compute_queries()
            self.learner = method.begin_task(self.task, self.data)
            trains_lora = self.learner is not None and method.trains_lora(self.task)
            self.lora = nn.ParameterDict(method.backbone.start_lora(method.config.lora_rank) if trains_lora else {})
            self.to(method.backbone.device)

    @property
    def method(self) -> Method[Any]:
        return self._method[0]

    @property
    def trained(self) -> Learner:
        if self.learner is None:
            raise RuntimeError("This method has nothing to train for this task. Go on to end_task.")
        return self.learner

    @property
    def reads_pixels(self) -> bool:
        return self.learner is not None and (self.learner.reads_pixels or len(self.lora) > 0)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensors]:
        return self.trained(self.method.backbone, batch)

    def set_progress(self, share: float) -> None:
        if self.learner is not None:
            self.learner.set_progress(share)

    def parameter_groups(self, learning_rate: float, lora_learning_rate: float) -> list[dict[str, Any]]:
        by_rate = defaultdict(list)
        for name, parameter in self.trained.named_parameters():
            by_rate[learning_rate * self.trained.relative_rate(name)].append(parameter)
        for parameter in self.lora.values():
            by_rate[lora_learning_rate].append(parameter)
        return [{"params": parameters, "lr": rate} for rate, parameters in by_rate.items()]

    def own_labels(self, labels: Tensor) -> Tensor:
        """From indices into all the model's classes, to indices into this task's."""
        labels, (ids, places) = labels.cpu().long(), self.task.class_ids.sort()
        if not torch.isin(labels, ids).all():
            raise ValueError(
                f"labels must index class_names, and belong to the open task: {self.task.class_ids.tolist()!r:.200}."
            )
        return places[torch.searchsorted(ids, labels)].to(self.method.backbone.device)

    def among_all_classes(self, logits: Tensor) -> Tensor:
        lowest = logits.new_full((len(logits), len(self.method.class_names)), torch.finfo(logits.dtype).min)
        return lowest.index_copy(1, self.task.class_ids.to(logits.device), logits)

    def check_same_classes(self, images: LabelledImages) -> None:
        if set(images.class_names) != set(self.task.class_names):
            raise ValueError("end_task needs data with the same classes as begin_task had.")

    @torch.no_grad()
    def finish(self, images: LabelledImages) -> None:
        method = self.method
        with self._undone_on_error():
            if not all(parameter.isfinite().all() for parameter in self.parameters()):
                raise FloatingPointError("Training left weights that are not finite. Try a lower learning rate.")
            self.eval()
            lora, device = {name: matrix.detach() for name, matrix in self.lora.items()}, method.backbone.device
            if lora:
                method.backbone.freeze_lora(lora)
            self.data.device = device
            # A method with image prompts asks its query of the plain backbone. For the others, a LoRA moves it.
            if (lora and not method.prompts_images) or images.digest != self.data.images.digest:
                self.data = replace(self.data, images=images, labels=self._labels(images))
                self._compute_queries()
            with _full_precision(device):
                tensors = method.end_task(self.task, self.data, self.learner) | lora
                # Copies, which the caller's optimiser cannot reach. The digest lets a save tell diverged models apart.
                tensors = {name: tensor.clone() for name, tensor in tensors.items()}
                tensors["data_digest"] = torch.tensor(list(bytes.fromhex(images.digest)), dtype=torch.uint8)
                learned = method.snapshot()
                method.restore(learned._replace(task_tensors=(*learned.task_tensors, tensors)))
                if self.statistics:
                    self.statistics.learn(self.data)

    def cancel(self) -> None:
        self.method.restore(self.before)

    def _labels(self, images: LabelledImages) -> Tensor:
        ids = dict(zip(self.task.class_names, self.task.class_ids.tolist(), strict=True))
        return torch.tensor([ids[label] for label in images.labels])

    def _compute_queries(self) -> None:
        with _full_precision(self.data.device):
            if self.statistics:
                self.data.queries = self.statistics.queries(self.data)
            elif self.method.reads_queries:
                self.data.queries = self.data.encode(lambda pixel_values: self.method.encode(pixel_values, None))

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.cancel()
            raise


def sum_losses(losses: Tensors) -> Tensor:
    return torch.stack([loss.float() for loss in losses.values()]).sum()


def name_for_task(taken: list[str], name: str | None) -> str:
    if name is None:
        numbers = range(len(taken) + 1, 2 * len(taken) + 2)
        return next(f"task-{number}" for number in numbers if f"task-{number}" not in taken)
    if (name := clean_name(name)) in taken:
        raise ValueError(f"This model has a task called {name!r} already. Choose another name.")
    return name


def _plan_task(method: Method[Any], images: LabelledImages, name: str | None) -> Task:
    all_names = dict.fromkeys([*method.class_names, *images.class_names])
    refuse_lookalikes(all_names)
    name = name_for_task([task.name for task in method.tasks], name)
    return Task.following(method.tasks, name, images.class_names, len(images))


def _full_precision(device: torch.device) -> torch.autocast:
    """What is stored must not depend on an autocast block that the caller's loop is in."""
    return torch.autocast(device.type, enabled=False)
