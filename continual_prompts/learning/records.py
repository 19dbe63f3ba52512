"""How a task enters the model's state, and the tasks that train nothing."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..classifiers.base import TaskFeatures
from ..data.labelled import LabelledImages
from ..data.names import clean_name
from ..methods.abilities import NamesClasses
from ..methods.base import Method
from ..state import known_images
from ..state.kinds import today
from ..state.model_state import BY_NAME, DATA_DIGEST, FinishedTask, ModelState
from ..state.task import Task
from ..storage.tensor_files import FixedTensors, serialise
from ..utils.devices import full_precision
from ..utils.lazy import Lazy
from ..utils.tensors import Tensors


def name_for_task(taken: list[str], name: str | None) -> str:
    if name is None:
        numbers = range(len(taken) + 1, 2 * len(taken) + 2)
        return next(f"task-{number}" for number in numbers if f"task-{number}" not in taken)
    name = clean_name(name)
    if name in taken:
        raise ValueError(f"This model has a task called {name!r} already. Choose another name.")
    return name


def finished_task(task: Task, tensors: Tensors, images: LabelledImages, is_new: Tensor) -> FinishedTask:
    # Copies, which the caller's optimiser cannot reach. The digest lets a save tell diverged models apart.
    tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    tensors[DATA_DIGEST] = torch.tensor(list(bytes.fromhex(images.digest)), dtype=torch.uint8)
    new_images = images.where(is_new.tolist())
    known = known_images.record(new_images, task.class_names)
    return FinishedTask(replace(task, images=len(new_images), date=today()), FixedTensors(tensors), Lazy.of(known))


def recorded(state: ModelState) -> ModelState:
    """With its last task in its history."""
    last = state.finished[-1]
    details = repr((last.task.name, last.task.class_names)).encode() + serialise(last.tensors)
    return state.recording("learn", details, keeps_scores=not last.task.class_names)


def with_empty_task(state: ModelState, name: str, images: LabelledImages) -> ModelState:
    """`state` after a task of nothing but known `images`, which teaches nothing but can be undone like any other."""
    task = Task.following(state.entries, name, class_names=[], images=0)
    return recorded(state.after(state, finished_task(task, {}, images, torch.zeros(len(images), dtype=torch.bool))))


@torch.no_grad()
def with_named_classes(method: Method[Any], names: Iterable[str], task_name: str | None) -> ModelState:
    """The method's state after a task of class `names` alone."""
    if not isinstance(method, NamesClasses):
        raise ValueError(
            "This model's method cannot learn a class from its name. "
            "The methods protps and zero-shot can, on a base that reads text: a CLIPModel or a SiglipModel."
        )
    before = method.state
    class_names = _class_names(names)
    before.refuse_rivals(class_names, by_name=True)
    task = Task.following(before.entries, name_for_task(before.task_names, task_name), class_names, images=0)
    with full_precision(method.backbone.device):
        tensors = method.name_classes(task) | {BY_NAME: torch.tensor(True)}
    if (before.classifier and not before.classifier.main.takes_names) or method.config.lora_rank:
        raise ValueError('Names cannot join a ridge or a LoRA. Create a model with classifier="gaussian", lora_rank=0.')
    state = before.after(before, finished_task(task, tensors, LabelledImages(), torch.empty(0, dtype=torch.bool)))
    if state.classifier:
        no_features = torch.empty(0, method.backbone.image.feature_size)
        nothing = TaskFeatures(no_features, torch.empty(0, dtype=torch.long), task.class_ids)
        with full_precision(no_features.device):
            state = replace(state, classifier=state.classifier.learn(nothing))
    return recorded(state)


def _class_names(names: Iterable[str]) -> list[str]:
    listed = [] if isinstance(names, str) else list(names)
    if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
        raise TypeError('Pass a list of names, even for one: ["heron"].')
    if not listed:
        raise ValueError("There are no names to add.")
    return list(dict.fromkeys(map(clean_name, listed)))
