"""Renaming, merging and retiring classes."""

from typing import Any

import torch

from .methods.base import Method
from .methods.knowledge import Knowledge, Task, classes_of, ids_by_name
from .methods.statistics_classifier import StatisticsClassifier


@torch.inference_mode(False)  # a method may retrain its classifier
def relabelled(
    knowledge: Knowledge, old: str, new: str, method: Method[Any], statistics: StatisticsClassifier | None
) -> Knowledge:
    """`knowledge` with the class `old` called `new`: a new name, another class or `RETIRED`. Task tensors stay."""
    tasks: list[Task] = []
    for task in knowledge.tasks:
        names = [new if name == old else name for name in task.class_names]
        tasks.append(Task.following(tasks, task.name, names, task.images))
    renamed, before, after = knowledge._replace(tasks=tuple(tasks)), classes_of(knowledge.tasks), classes_of(tasks)
    if len(after) == len(before):
        return renamed
    ids, present = ids_by_name(after), method.snapshot()
    destinations = torch.tensor([ids[new if name == old else name] for name in before])
    try:
        method.restore(renamed)
        method.regroup(destinations)
        if statistics:
            statistics.regroup(destinations)
        return method.snapshot()
    finally:
        method.restore(present)
