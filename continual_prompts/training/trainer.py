"""`ContinualTrainer`."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator

from ..active_task import ActiveTask, name_for_task
from ..data.sources import EVALUATION_SPLITS, load_images
from ..methods.cache import FeatureCache
from ..model import ContinualModel
from ..storage.manifest import Measurement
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
    images: int
    steps: int
    seconds: float
    losses: dict[str, float]  # means over the last steps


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
        """Learn the classes in `data`. If that fails or is interrupted, the model stays as it was."""
        model = self.model
        config = replace(self.config)
        started = time.perf_counter()
        model.require_no_open_task("begin another")
        name = name_for_task(model.task_names, name)
        images = load_images(data)
        known = set(model.class_names)
        self.processes.check_agree((images.digest, model.task_names, model.class_names))
        key = (config.seed, len(model.state.tasks))
        with seeded(*key, "begin"):
            active = ActiveTask.begin(model.method, model.preprocessing, images, name, self.processes)
        steps = 0
        losses = {}
        if active.trains:
            loop = TrainingLoop(active, config, self.accelerator)
            steps = loop.step_count
            losses = loop.run()
        with seeded(*key, "end"):
            model.commit(active.finish(images, steps))
        return TaskReport(
            name=name,
            new_classes=[one for one in images.class_names if one not in known],
            returning_classes=[one for one in images.class_names if one in known],
            images=len(images),
            steps=steps,
            seconds=time.perf_counter() - started,
            losses=losses,
        )

    def evaluate(self, data: Any, classes: Sequence[str] | None = None) -> EvaluationReport:
        """Accuracy among all learned classes, or among `classes` alone and on their images alone.

        The model card quotes the last evaluation among all classes.
        """
        model = self.model
        images = load_images(data, split=EVALUATION_SPLITS)
        self.processes.check_agree((images.digest, model.task_names, model.class_names))
        model.require_no_open_task("evaluate")
        predictor = model.predictor.with_cache(self._cache())
        report = evaluate(predictor, model.preprocessing, images, classes, self.processes)
        if classes is None:
            measurement = Measurement(accuracy=report.accuracy, images=report.images, classes=len(report.per_class))
            model.measurements = {predictor.state.history: measurement}
        return report

    def _cache(self) -> FeatureCache | None:
        if torch.is_autocast_enabled(self.model.device.type):
            return None
        undone = self.model.state.undone_tasks  # after an undo, a task's number stands for another prompt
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
