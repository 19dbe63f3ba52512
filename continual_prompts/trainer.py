"""`ContinualTrainer`."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from accelerate import Accelerator

from .data.labelled import LabelledImages
from .data.loading import images_for, images_to_learn
from .data.names import refuse_lookalikes
from .data.sources.splits import EVALUATION_SPLITS
from .evaluation.accuracy import evaluate, for_card
from .evaluation.comparison import compared
from .evaluation.exam import Examiner
from .evaluation.report import EvaluationReport, Validation
from .evaluation.thresholds import CalibrationReport
from .learning.active_task import HeldOutAccuracy, Outcome
from .learning.plan import TaskPlan
from .learning.records import name_for_task, with_empty_task
from .learning.suspects import SuspectLabel, suspect_labels
from .model import ContinualModel
from .state.model_state import ModelState
from .training.accelerators import default_accelerator, log, processes_of
from .training.config import TrainingConfig, checked_config
from .training.forecast import Forecast, forecast
from .training.loop import TrainingLoop
from .training.steps import seeded
from .utils.settings import Weight, checked

logger = logging.getLogger(__name__)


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
        suspect_labels: The images whose labels look wrong, likeliest first.
        validation: How the accuracy changed, if validation images were given.
        epochs: The passes over its training images that the steps amount to.
        held_out: The accuracy on the images that a model which adapts to every task held out, if it did.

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
    known_images: int
    adaptation: Outcome | None = None
    suspect_labels: list[SuspectLabel] = field(default_factory=list, repr=False)
    validation: Validation | None = field(default=None, repr=False)
    epochs: float = 0.0
    held_out: HeldOutAccuracy | None = None


class DropError(ValueError):
    """A task would have cost an earlier class more than `max_drop`, so the model stays as it was.

    Args:
        message: Which classes, and how much.
        report: What the task would have done, with its `validation`.

    Example:
        ```python
        try:
            trainer.train_task("photos/autumn", validation="photos/held-out", max_drop=10)
        except DropError as error:
            print(error.report.validation.changes)
        ```
    """

    def __init__(self, message: str, report: TaskReport) -> None:
        super().__init__(message)
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return DropError, (str(self), self.report)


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
        self.config = checked_config(config)
        self.accelerator = accelerator or default_accelerator()
        self.processes = processes_of(self.accelerator)
        self.model = model.to(self.accelerator.device)
        self.examiner = Examiner(model.preprocessing, self.processes)

    def plan_task(self, data: Any) -> TaskPlan:
        """Read a task's data, and tell what is new in it. Nothing is learned.

        Args:
            data: Labelled images: anything that `load_images` reads.

        Returns:
            The plan, which `train_task` takes in place of the data. `TaskPlan` has an example.
        """
        model = self.model
        with model.changing("plan another") as before:
            if isinstance(data, TaskPlan) and data.before is before:
                return data
            images = images_to_learn(model.preprocessing, data.given if isinstance(data, TaskPlan) else data)
            return TaskPlan.of(before, images, sees_known=model.mode.task.sees_known_images)

    def forecast(self, data: Any) -> Forecast:
        """Tell how long learning a task would take, by timing a few of its images. Nothing is learned.

        Args:
            data: As for `train_task`.

        Returns:
            The steps and the time. `Forecast` has an example.
        """
        model = self.model
        return forecast(
            model.predictor, model.mode, model.preprocessing, self.plan_task(data), self.config, self.accelerator
        )

    def train_task(
        self,
        data: Any,
        name: str | None = None,
        *,
        same_classes: bool = False,
        validation: Any = None,
        max_drop: float | None = None,
    ) -> TaskReport:
        """Learn one task. If that fails or is interrupted, the model stays as it was.

        An image that the model knows under the same label does not count again. Other threads can go on predicting.

        Args:
            data: Labelled images, such as a folder with one folder per class: anything that `load_images` reads.
                Or their plan, from `plan_task`.
            name: By default "task-1", "task-2" and so on.
            same_classes: Whether known names are sure to mean the same things, however different their images look.
            validation: Held-out images, on which the model is compared before and after the task.
            max_drop: The most percentage points that an earlier class may lose on those.

        Returns:
            What was learned, and which labels look wrong. `TaskReport` has an example.

        Raises:
            ValueError: If the data cannot be read or does not suit the method, the name is taken, or a known class's
                name seems to be used for something else.
            DropError: If an earlier class would lose more than `max_drop`.
            FloatingPointError: If the loss stops being finite.
        """
        started = time.perf_counter()
        model = self.model
        with model.changing("begin another") as before:
            name = name_for_task(before.task_names, name)
            plan = self.plan_task(data)
            self.processes.check_agree((plan.given.digest, before.task_names, before.class_names))
            held_out = None if validation is None else images_for(model.preprocessing, validation, EVALUATION_SPLITS)
            check_validation(held_out, before.class_names, plan.given.class_names, max_drop)
            if held_out and max_drop is not None and (unguarded := set(before.class_names) - set(held_out.class_names)):
                warning = "--max-drop cannot guard %d class(es) with no images, such as %r."
                logger.warning(warning, len(unguarded), min(unguarded))
            after, report = self._learn(plan, name, same_classes)
            report = replace(report, seconds=time.perf_counter() - started)
            if held_out is not None:
                report = self._validated(report, after, held_out, max_drop)
            model.commit(after)
        self._log(report)
        return report

    def evaluate(
        self, data: Any, classes: Sequence[str] | None = None, *, by: str | Sequence[str] | None = None
    ) -> EvaluationReport:
        """`ContinualModel.evaluate`, shared among the processes. Features are kept, so a second call is quick.

        Args:
            data: Labelled images: anything that `load_images` reads.
            classes: Only these compete, and only their images count.
            by: A column of the data, to give the accuracy for each of its values.

        Returns:
            The accuracies, and every wrong image.
        """
        return self.model.evaluate(data, classes, by=by, examiner=self.examiner)

    def calibrate(self, data: Any, max_error: float = 0.02) -> CalibrationReport:
        """`ContinualModel.calibrate`, shared among the processes.

        Args:
            data: Held-out images like those that the model will meet.
            max_error: The share of labels that may be wrong, between 0 and 1.

        Returns:
            The threshold, and the share of images that it labels.
        """
        return self.model.calibrate(data, max_error, examiner=self.examiner)

    def _learn(self, plan: TaskPlan, name: str, same_classes: bool) -> tuple[ModelState, TaskReport]:
        report = TaskReport(name, plan.new_classes, plan.returning_classes, plan.images, 0, 0.0, {}, plan.known_images)
        if not plan.images:
            suspects = suspect_labels(plan, None, self.model.method)
            return with_empty_task(plan.before, name, plan.given), replace(report, suspect_labels=suspects)
        config = replace(self.config)  # checked again, since it may have been edited
        key = (config.seed, len(plan.before.tasks))
        with seeded(*key, "begin"):
            active = self.model.opened(plan, name, self.processes, same_classes)
        suspects = suspect_labels(plan, active.data, active.method)
        if active.is_worth_training:
            loop = TrainingLoop(active, config, self.accelerator)
            epochs = loop.step_count / loop.steps.per_epoch
            report = replace(report, losses=loop.run(), steps=loop.step_count, epochs=epochs)
        with seeded(*key, "end"):
            after = active.finish(plan, report.steps)
        return after, replace(report, adaptation=active.outcome, held_out=active.held_out, suspect_labels=suspects)

    def _log(self, report: TaskReport) -> None:
        """To the accelerator's trackers, after the losses that the steps have logged."""
        figures: dict[str, float] = {"classes": len(self.model.class_names), "images": report.images}
        if held_out := report.held_out:
            figures["held_out_accuracy"] = held_out.accuracy
        if validation := report.validation:
            figures["validation_accuracy"] = validation.after.accuracy
        log(
            self.accelerator, {f"task/{name}": figure for name, figure in figures.items()}, self.model.state.steps_taken
        )

    def _validated(
        self, report: TaskReport, after: ModelState, images: LabelledImages, max_drop: float | None
    ) -> TaskReport:
        """`report` with the comparison, unless the state `after` costs too much."""
        model = self.model
        examiner = Examiner(model.preprocessing, self.processes)  # ours must keep no features of a task that is dropped
        earlier = model.class_names
        old, new = (examiner.exam(predictor, images) for predictor in (model.predictor, model.predictor_for(after)))
        validation = Validation(None, evaluate(new))
        if not set(earlier).isdisjoint(images.class_names):
            validation = replace(validation, before=evaluate(old, earlier), comparison=compared(old, new))
        report = replace(report, validation=validation)
        if max_drop is not None and (dropped := [one for one in validation.changes.items() if -one[1] > max_drop]):
            worst, change = dropped[0]
            raise DropError(
                f"Nothing was learned: {len(dropped)} earlier class(es) would lose more than {max_drop:g} points, "
                f"and {worst!r} would lose {-change:.1f}.",
                report,
            )
        model.measurements = {after.history: for_card(validation.after, images)}
        return report


def check_validation(
    images: LabelledImages | None, earlier: Sequence[str], taught: Sequence[str], max_drop: float | None
) -> None:
    """Whatever would stop the comparison after training must stop us before it."""
    checked("max_drop", max_drop, Weight | None)
    if images is None:
        if max_drop is not None:
            raise ValueError("--max-drop needs --validation images to measure the drop on (max_drop needs validation).")
        return
    refuse_lookalikes(images.class_names, known=[*earlier, *taught])
    if set(images.class_names).isdisjoint([*earlier, *taught]):
        raise ValueError("The validation data has none of the model's classes, nor of the new task's.")
    if max_drop is not None and earlier and set(images.class_names).isdisjoint(earlier):
        raise ValueError("--max-drop guards the earlier classes, and the validation data has none of them.")
