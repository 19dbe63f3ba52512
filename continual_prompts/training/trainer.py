"""`ContinualTrainer`."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator

from ..active_task import ActiveTask
from ..adaptation import Outcome
from ..data.labelled import LabelledImages
from ..data.listing import EVALUATION_SPLITS
from ..data.sources import load_images
from ..methods.cache import FeatureCache
from ..model import ContinualModel
from ..state.known_images import images_to_train_on, new_among
from ..state.model_state import ModelState
from ..storage.manifest import Measurement
from ..task_records import name_for_task, with_empty_task
from ..utils.processes import Processes
from .config import TrainingConfig
from .evaluation import EvaluationReport, evaluate
from .loop import TrainingLoop
from .steps import seeded


@dataclass(frozen=True)
class TaskReport:
    name: str
    new_classes: list[str]
    returning_classes: list[str]
    images: int  # that were new
    steps: int
    seconds: float
    losses: dict[str, float]  # means over the last steps
    known_images: int = 0  # that had been learned under the same label, and did not count again
    adaptation: Outcome | None = None  # what became of the features, in a model that adapts to every task


class ContinualTrainer:
    """Teaches a `ContinualModel` task after task, on the accelerator's device. All processes make each call."""

    def __init__(
        self, model: ContinualModel, config: TrainingConfig | None = None, accelerator: Accelerator | None = None
    ) -> None:
        if not isinstance(model, ContinualModel):
            raise TypeError(f"model must come from get_continual_model(), and is a {type(model).__name__}.")
        self.accelerator = accelerator or default_accelerator()
        self.processes = _processes_of(self.accelerator)
        self.model = model.to(self.accelerator.device)
        self.config = config or TrainingConfig()
        self._caches: dict[int, FeatureCache] = {}

    def train_task(self, data: Any, name: str | None = None) -> TaskReport:
        """Learn the classes in `data`. If that fails or is interrupted, the model stays as it was.

        An image that the model knows under the same label does not count again. Other threads can go on predicting.
        """
        started = time.perf_counter()
        with self.model.changing("begin another") as before:
            name = name_for_task(before.task_names, name)
            images = load_images(data)
            self.processes.check_agree((images.digest, before.task_names, before.class_names))
            new_images = images.where(new_among(images, before))
            if len(new_images) == 0:
                after = with_empty_task(before, name, images)
                losses: dict[str, float] = {}
                outcome = None
            else:
                after, losses, outcome = self._learn(images_to_train_on(images, before), name)
            self.model.commit(after)
        known_classes = set(before.class_names)
        return TaskReport(
            name=name,
            new_classes=[one for one in new_images.class_names if one not in known_classes],
            returning_classes=[one for one in new_images.class_names if one in known_classes],
            images=len(new_images),
            steps=after.steps_taken - before.steps_taken,
            seconds=time.perf_counter() - started,
            losses=losses,
            known_images=len(images) - len(new_images),
            adaptation=outcome,
        )

    def evaluate(self, data: Any, classes: Sequence[str] | None = None) -> EvaluationReport:
        """Accuracy among all learned classes, or among `classes` alone and on their images alone.

        The model card quotes the last evaluation among all classes.
        """
        model = self.model
        images = load_images(data, split=EVALUATION_SPLITS)
        self.processes.check_agree((images.digest, model.task_names, model.class_names))
        predictor = model.predictor
        predictor = predictor.with_cache(self._cache(predictor.state))
        report = evaluate(predictor, model.preprocessing, images, classes, self.processes)
        if classes is None:
            measurement = Measurement(accuracy=report.accuracy, images=report.images, classes=len(report.per_class))
            model.measurements = {predictor.state.history: measurement}
        return report

    def _learn(self, images: LabelledImages, name: str) -> tuple[ModelState, dict[str, float], Outcome | None]:
        """The model's state after the task, the last losses, and what became of the features."""
        config = replace(self.config)  # checked again, since it may have been edited
        method = self.model.method
        key = (config.seed, len(method.state.tasks))
        with seeded(*key, "begin"):
            active = ActiveTask.begin(method, self.model.preprocessing, images, name, self.processes)
        loop = TrainingLoop(active, config, self.accelerator) if active.is_worth_training else None
        losses = loop.run() if loop else {}
        with seeded(*key, "end"):
            after = active.finish(images, steps=loop.step_count if loop else 0)
        return after, losses, active.outcome

    def _cache(self, state: ModelState) -> FeatureCache | None:
        if torch.is_autocast_enabled(self.model.device.type):
            return None
        undone = state.undone_tasks  # after an undo, a task's number stands for another prompt
        self._caches = {undone: self._caches.get(undone) or FeatureCache()}
        return self._caches[undone]


def default_accelerator(**options: Any) -> Accelerator:
    # Unless it is told to use the CPU, Accelerate takes each of several CPU processes for a run of its own.
    return Accelerator(cpu=_launched_processes() > 1 and not torch.accelerator.is_available(), **options)


def _launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _processes_of(accelerator: Accelerator) -> Processes:
    if accelerator.num_processes < _launched_processes():
        raise ValueError("Several processes were launched, but this Accelerator sees one. Use Accelerator(cpu=True).")
    if (kind := accelerator.distributed_type.value) != "NO" and not kind.startswith("MULTI_"):
        raise ValueError(f"{kind} is not supported. Few parameters train, so plain data parallelism is enough.")
    return Processes(accelerator.process_index, accelerator.num_processes)
