"""What a model scores on a scenario's test images, after one of its tasks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..methods.base import Method
from ..methods.visual_prompts import SelectingMethod
from ..trainer import ContinualTrainer
from ..utils.metrics import auroc, calibration_error, sureness
from .scenario import Scenario

VOTING_BATCH_SIZE = 32


def selector_of(method: Method[Any]) -> SelectingMethod[Any] | None:
    """The method, if the model's classifier first selects a prompt."""
    return method if isinstance(method, SelectingMethod) and method.config.uses_own_classifier else None


class Evaluator:
    """Asks about the test images of all classes taught so far. No answer is given the image's task."""

    def __init__(self, trainer: ContinualTrainer, scenario: Scenario) -> None:
        self.model = model = trainer.model
        self.exam = trainer.examiner.exam(model.predictor, scenario.test)
        self.scenario = scenario
        self.task_count = len(model.task_names)
        self.ids = {name: index for index, name in enumerate(model.class_names)}
        labels = self.exam.data.labels
        self.rows = (labels >= 0).nonzero().flatten()
        self.labels = labels[self.rows]
        self.tasks = scenario.test_tasks[self.rows]
        self.answers, self.scores, self.distances, self.partial_answers = self.exam.verdicts(self.rows)
        self.right = self.answers == self.labels
        self.selector = selector_of(model.method)
        self.affinity = self._ask(self.rows, lambda method, batch: method.affinity(batch)) if self.selector else None

    def evaluate(self) -> dict[str, Any]:
        """The scores of a `Stage`."""
        picked = self._picked_tasks()
        picked_right = picked == self.tasks
        in_a_task = (self.tasks >= 0) & (self.tasks < self.task_count)
        of_task = [self.tasks == task for task in range(self.task_count)]
        per_class = self.labels.bincount(self.right.double()) / self.labels.bincount()
        return {
            "accuracy": _mean(self.right),
            "per_task": [_mean(self.right[own]) for own in of_task],
            "per_class_mean": _mean(per_class),
            "per_classifier": {name: _mean(answers == self.labels) for name, answers in self.partial_answers.items()},
            "per_dataset": self._per_dataset(),
            "calibration_error": calibration_error(self.scores, self.right),
            "right_task": _mean(picked_right[in_a_task]),
            "task_confusion": [picked[own].bincount(minlength=self.task_count).tolist() for own in of_task],
        }

    def unknown_auroc(self) -> float | None:
        """How well the score and the distance tell these images from those of the classes that are still to come."""
        unknown = (self.exam.data.labels < 0).nonzero().flatten()
        if not len(unknown):
            return None
        others = self.exam.verdicts(unknown)
        return auroc(sureness(self.scores, self.distances), sureness(others.scores, others.distances))

    def accuracy_with_batch_voting(self) -> float:
        """As in L2P's code: a batch of one task's images shares the prompt that suits it best, which leaks."""
        assert self.selector is not None and self.affinity is not None
        answers = torch.empty_like(self.answers)
        for task in self.tasks.unique():
            own = (self.tasks == task).nonzero().flatten()
            generator = torch.Generator().manual_seed(0)
            mixed = own[torch.randperm(len(own), generator=generator)]
            for batch in mixed.split(VOTING_BATCH_SIZE):
                vote = self.selector.vote(self.affinity[batch])
                answers[batch] = self._ask(self.rows[batch], partial(_answers_by, vote))
        return _mean(answers == self.labels)

    def _picked_tasks(self) -> Tensor:
        """The task whose prompt was selected, or else the last one that taught the answer."""
        if self.selector and self.selector.selects_tasks and self.affinity is not None:
            return self.affinity.argmax(dim=1)
        return self.model.method.index.latest_tasks().cpu()[self.answers]

    def _per_dataset(self) -> dict[str, float]:
        """On each data set that has been taught in full, with its own classes alone to choose from."""
        accuracies = {}
        for dataset, names in self.scenario.classes.items():
            if all(name in self.ids for name in names):
                ids = torch.tensor([self.ids[name] for name in names])
                own = torch.isin(self.labels, ids)
                answers = self.exam.verdicts(self.rows[own], ids).answers if len(ids) < len(self.ids) else self.answers
                accuracies[dataset] = _mean(answers == self.labels[own])
        return accuracies

    def _ask(self, rows: Tensor, ask: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """What `ask` makes of the selecting method and each batch."""
        return self.exam.ask(rows, lambda cached, batch: ask(cached.method, batch))


def _answers_by(vote: Tensor, method: SelectingMethod[Any], pixel_values: Tensor) -> Tensor:
    votes = vote.to(pixel_values.device).expand(len(pixel_values), -1)
    return method.classify_by(pixel_values, votes).argmax(dim=1)


def _mean(values: Tensor) -> float:
    return float(values.double().nanmean())
