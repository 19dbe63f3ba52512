"""`ContinualTrainer`."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple

import torch
from accelerate import Accelerator
from pydantic import Field

from ..data.labelled import LabelledImages
from ..data.loading import images_for
from ..data.passes import TaskImages
from ..data.sources.listing import EVALUATION_SPLITS, read_column
from ..evaluation.accuracy import evaluate
from ..evaluation.report import EvaluationReport
from ..evaluation.thresholds import CalibrationReport, calibrate
from ..learning.active_task import ActiveTask
from ..learning.adaptation import Outcome
from ..learning.records import name_for_task, with_empty_task
from ..learning.suspects import SuspectLabel, contradictions, misfits
from ..model import ContinualModel
from ..predicting.cache import FeatureCache
from ..state.known_images import images_to_train_on, new_among
from ..state.model_state import ModelState
from ..state.task import ids_of
from ..storage.manifest import Measurement
from ..utils.processes import Processes
from ..utils.settings import checked
from .config import TrainingConfig
from .loop import TrainingLoop
from .steps import seeded

_ErrorRate = Annotated[float, Field(gt=0, lt=1, description="a share between 0 and 1, such as 0.02")]


@dataclass(frozen=True)
class TaskReport:
    """What `ContinualTrainer.train_task` did.

    Attributes:
        name: The task's.
        new_classes: Those that the model did not have.
        returning_classes: Those that it had, and that got more images.
        images: Those that were new.
        steps: Of the optimiser.
        seconds: For the whole call.
        losses: Each part's mean over the last steps.
        known_images: Those that had been learned under the same label, and did not count again.
        adaptation: What became of the features, in a model that adapts to every task.
        suspect_labels: The images whose labels look wrong, likeliest first. Each has a `file`, `row` and `label`, a
            `suggestion` and a `reason`.

    Example:
        ```python
        report = trainer.train_task("photos/autumn")
        print(report.new_classes, report.suspect_labels[:5])
        ```
    """

    name: str
    new_classes: list[str]
    returning_classes: list[str]
    images: int
    steps: int
    seconds: float
    losses: dict[str, float]
    known_images: int = 0
    adaptation: Outcome | None = None
    suspect_labels: list[SuspectLabel] = field(default_factory=list, repr=False)


class _Learned(NamedTuple):
    state: ModelState
    losses: dict[str, float]
    outcome: Outcome | None
    misfits: list[SuspectLabel]


class ContinualTrainer:
    """Teaches a model task after task, measures it and calibrates it. With several processes, all make each call.

    Args:
        model: From `get_continual_model` or `from_pretrained`. It is moved to the accelerator's device.
        config: How to train. By default, as the method does best.
        accelerator: Your own `accelerate.Accelerator`. By default one that takes the GPU, if there is one.

    Raises:
        ValueError: If the accelerator uses DeepSpeed or FSDP.

    Example:
        ```python
        trainer = ContinualTrainer(model, TrainingConfig(epochs=2))
        trainer.train_task("photos/spring")
        print(trainer.evaluate("photos/held-out").accuracy)
        ```
    """

    def __init__(
        self, model: ContinualModel, config: TrainingConfig | None = None, accelerator: Accelerator | None = None
    ) -> None:
        if not isinstance(model, ContinualModel):
            raise TypeError(f"model must come from get_continual_model(), and is a {type(model).__name__}.")
        if not isinstance(config, TrainingConfig | None):
            raise TypeError(f"config must be a continual_prompts.TrainingConfig, and is a {type(config).__name__}.")
        self.accelerator = accelerator or default_accelerator()
        self.processes = _processes_of(self.accelerator)
        self.model = model.to(self.accelerator.device)
        self.config = config or TrainingConfig()
        self._caches: dict[int, FeatureCache] = {}

    def train_task(self, data: Any, name: str | None = None, *, same_classes: bool = False) -> TaskReport:
        """Learn one task. If that fails or is interrupted, the model stays as it was.

        An image that the model knows under the same label does not count again. Other threads can go on predicting.

        Args:
            data: Labelled images, such as a folder with one folder per class: anything that `load_images` reads.
            name: By default "task-1", "task-2" and so on.
            same_classes: Whether known names are sure to mean the same things, however different their images look.

        Returns:
            What was learned, and which labels look wrong.

        Raises:
            ValueError: If the data cannot be read or does not suit the method, the name is taken, or a known class's
                name seems to be used for something else.
            FloatingPointError: If the loss stops being finite.

        Example:
            ```python
            trainer.train_task("photos/autumn", name="autumn")
            ```
        """
        started = time.perf_counter()
        with self.model.changing("begin another") as before:
            name = name_for_task(before.task_names, name)
            images = images_for(self.model.preprocessing, data)
            self.processes.check_agree((images.digest, before.task_names, before.class_names))
            new_images = images.where(new_among(images, before))
            suspects = contradictions(images, before)
            if new_images:
                learned = self._learn(images_to_train_on(images, before), name, same_classes)
            else:
                learned = _Learned(with_empty_task(before, name, images), {}, None, [])
            self.model.commit(learned.state)
        known_classes = set(before.class_names)
        named_rows = {suspect.row for suspect in suspects}
        return TaskReport(
            name=name,
            new_classes=[one for one in new_images.class_names if one not in known_classes],
            returning_classes=[one for one in new_images.class_names if one in known_classes],
            images=len(new_images),
            steps=learned.state.steps_taken - before.steps_taken,
            seconds=time.perf_counter() - started,
            losses=learned.losses,
            known_images=len(images) - len(new_images),
            adaptation=learned.outcome,
            suspect_labels=suspects + [one for one in learned.misfits if one.row not in named_rows],
        )

    def evaluate(
        self, data: Any, classes: Sequence[str] | None = None, *, by: str | Sequence[str] | None = None
    ) -> EvaluationReport:
        """Measure the accuracy, and list the mistakes. The model card quotes the last evaluation among all classes.

        Args:
            data: Labelled images: anything that `load_images` reads. Of data with splits, the test split.
            classes: Only these compete, and only their images count. By default, all that the model has.
            by: A column of the data, such as "camera", to give the accuracy for each of its values.
                Or those values themselves, one for each row.

        Returns:
            The accuracies, and every wrong image.

        Raises:
            ValueError: If the data cannot be read, lacks the column `by`, or has none of the model's classes.

        Example:
            ```python
            report = trainer.evaluate("test.csv", by="camera")
            print(report.accuracy, report.per_group)
            ```
        """
        if isinstance(by, str) and isinstance(data, LabelledImages):
            raise ValueError("Loaded images have no columns. Pass the data itself, or a value for each row as by.")
        groups = read_column(data, by, EVALUATION_SPLITS, None) if isinstance(by, str) else by
        predictor = self.model.predictor
        held_out = self._held_out(data, predictor.state)
        if groups is not None and len(groups) != len(held_out.images.sources):
            raise ValueError(f"by has {len(groups)} values, and the data has {len(held_out.images.sources)} rows.")
        groups = None if groups is None else list(map(str, groups))
        report = evaluate(predictor, self._cache(predictor.state), held_out, classes, groups)
        if classes is None:
            measurement = Measurement(
                accuracy=report.accuracy,
                images=report.images,
                classes=len(report.per_class),
                data=held_out.images.name,
                learned_images=report.learned_images,
            )
            self.model.measurements = {predictor.state.history: measurement}
        return report

    def calibrate(self, data: Any, max_error: float = 0.02) -> CalibrationReport:
        """Choose the threshold that labels most images while at most `max_error` of the labels are wrong.

        `predict` then uses it, and also withholds the label of an image that is far from all classes. It is saved
        with the model. After a change of the model it still applies, but promises nothing until you calibrate again.

        Args:
            data: Held-out images like those that the model will meet. An image of a class that was never taught
                counts as an error if it gets a label.
            max_error: The share of labels that may be wrong, between 0 and 1.

        Returns:
            The threshold, and the share of images that it labels.

        Raises:
            ValueError: If the images are too few for the promise, or no threshold keeps it. Nothing changes then.

        Example:
            ```python
            print(trainer.calibrate("photos/held-out", max_error=0.05).coverage)
            ```
        """
        max_error = checked("max_error", max_error, _ErrorRate)
        model = self.model
        with model.changing("calibrate") as before:
            held_out = self._held_out(data, before)
            acceptance, report = calibrate(model.predictor, self._cache(before), held_out, max_error)
            after = replace(before.recording("calibrate", repr(acceptance).encode()), acceptance=acceptance)
            model.commit(after)
            if measurement := model.measurements.get(before.history):  # the answers themselves have not changed
                model.measurements = {after.history: measurement}
        return report

    def _held_out(self, data: Any, state: ModelState) -> TaskImages:
        """The images, with -1 for a class that the model lacks."""
        preprocessing = self.model.preprocessing
        images = images_for(preprocessing, data, EVALUATION_SPLITS)
        self.processes.check_agree((images.digest, state.task_names, state.class_names))
        labels = ids_of(images.labels, state.class_names)
        return TaskImages(images, labels, preprocessing, self.model.device, self.processes)

    def _learn(self, images: LabelledImages, name: str, same_classes: bool) -> _Learned:
        config = replace(self.config)  # checked again, since it may have been edited
        method = self.model.method
        key = (config.seed, len(method.state.tasks))
        with seeded(*key, "begin"):
            active = ActiveTask.begin(method, self.model.preprocessing, images, name, self.processes, same_classes)
        suspects = misfits(active)
        loop = TrainingLoop(active, config, self.accelerator) if active.is_worth_training else None
        if self.accelerator.log_with and not self.accelerator.trackers:
            self.accelerator.init_trackers("continual-prompts")
        losses = loop.run() if loop else {}
        with seeded(*key, "end"):
            after = active.finish(images, steps=loop.step_count if loop else 0)
        return _Learned(after, losses, active.outcome, suspects)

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
