"""`continual-prompts learn`."""

import logging
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..adaptation import EXPLANATIONS
from ..data.labelled import LabelledImages
from ..data.listing import EVALUATION_SPLITS, TRAINING_SPLITS
from ..data.names import refuse_lookalikes
from ..methods import DEFAULT_METHOD
from ..methods.registry import method_named
from ..model import ContinualModel
from ..state.known_images import new_among
from ..storage.folder import holds_model, locked, open_folder, refuse_occupied
from ..training.checkpoint import remove_checkpoints
from ..training.config import TrainingConfig
from ..training.trainer import ContinualTrainer, TaskReport, default_accelerator
from ..utils.settings import checked, refuse_unknown
from .inputs import read_data, read_settings
from .models import new_model, saved_model
from .output import show

logger = logging.getLogger(__name__)

CHECKPOINTS = ".checkpoints"


def learn(options: Namespace) -> None:
    folder = Path(options.model).expanduser()
    settings = read_settings(options)
    refuse_occupied(folder)
    method = open_folder(folder).manifest.method if holds_model(folder) else settings.get("method", DEFAULT_METHOD)
    config_class = method_named(checked("method", settings.get("method", method), str)).config_class
    refuse_unknown("setting", settings, ["base", "method", *config_class.field_names(), *TrainingConfig.field_names()])
    training = {name: settings.pop(name) for name in TrainingConfig.field_names() if name in settings}
    config = TrainingConfig(**{"checkpoint_dir": folder / CHECKPOINTS, **training})
    accelerator = _accelerator(options)
    images = read_data(options, options.data, options.split or TRAINING_SPLITS)
    validation = read_data(options, options.validation, EVALUATION_SPLITS) if options.validation else None
    created = None if holds_model(folder) else new_model(settings)  # a mistake here leaves no folder behind

    # The lock spans loading to saving, so that a second command builds on this one's task.
    with locked(folder) if accelerator.is_main_process else nullcontext():
        accelerator.wait_for_everyone()
        model = created if created and not holds_model(folder) else saved_model(folder, settings)
        trainer = ContinualTrainer(model, config, accelerator)
        if validation:  # whatever would stop the second evaluation must stop us before training
            names = [*model.class_names, *images.class_names]
            refuse_lookalikes([*names, *validation.class_names])
            if set(names).isdisjoint(validation.class_names):
                raise ValueError(f"{options.validation} has none of the model's classes, nor of the new task's.")
        if any(new_among(images, model.state)):
            before = _accuracies(trainer, validation, model.class_names)  # named, since the new ones are not known yet
            report = trainer.train_task(images, options.name)
            after = _accuracies(trainer, validation, None)
            model.save_pretrained(folder)
        else:  # as when the command is run again after it has saved
            before = after = _accuracies(trainer, validation, None)
            report = TaskReport("", [], [], images=0, steps=0, seconds=0.0, losses={}, known_images=len(images))
        if accelerator.is_main_process:
            remove_checkpoints(folder / CHECKPOINTS)
            _show_report(options, model, report, before, after)
    accelerator.end_training()


def _accelerator(options: Namespace) -> Accelerator:
    if not options.tracker:
        return default_accelerator()
    accelerator = default_accelerator(log_with=options.tracker, project_dir=options.log_dir)
    if not accelerator.log_with:
        raise ValueError(f"The tracker {options.tracker} is not installed.")
    accelerator.init_trackers(Path(options.model).resolve().name)
    return accelerator


def _accuracies(
    trainer: ContinualTrainer, validation: LabelledImages | None, classes: list[str] | None
) -> dict[str, float]:
    if validation is None or set(validation.class_names).isdisjoint(trainer.model.class_names):
        return {}
    return trainer.evaluate(validation, classes).per_class


def _show_report(
    options: Namespace, model: ContinualModel, report: TaskReport, before: dict[str, float], after: dict[str, float]
) -> None:
    status = dict.fromkeys(report.new_classes, "new") | dict.fromkeys(report.returning_classes, "returning")
    rows: list[dict[str, Any]] = [{"class": name, "status": kind} for name, kind in status.items()]
    document = asdict(report)
    if options.validation:
        rows = [
            {"class": name, "status": status.get(name, "earlier"), "before": before.get(name), "after": after.get(name)}
            for name in model.class_names
        ]
        document["validation"] = {"before": before, "after": after}
    outcome = f"Learned {report.name} from {report.images} images in {report.seconds:.0f} s."
    if not report.images:
        outcome = f"Nothing is new: all {report.known_images} images are known under these labels, so nothing changed."
    elif report.known_images:
        outcome += f" {report.known_images} more were repeats of known images, and did not count again."
    if report.adaptation:
        outcome += f" {EXPLANATIONS[report.adaptation]}"
    counts = f"{options.model} has {len(model.class_names)} class(es) from {len(model.task_names)} task(s)."
    if options.format == "csv" and not report.images:  # which has no place for a sentence
        logger.warning("%s", outcome)
    show(options.format, document, rows, f"{outcome} {counts}")
