"""`continual-prompts learn`."""

import logging
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from accelerate import Accelerator

from ..data.images.preprocessing import Preprocessing
from ..data.labelled import LabelledImages
from ..data.loading import check_images
from ..data.names import refuse_lookalikes
from ..data.sources.listing import EVALUATION_SPLITS, TRAINING_SPLITS
from ..evaluation.report import EvaluationReport
from ..learning.records import name_for_task
from ..methods import DEFAULT_METHOD
from ..methods.registry import method_named
from ..state.known_images import new_among
from ..storage.folder import holds_model, locked, open_folder, refuse_occupied
from ..training.checkpoint import remove_checkpoints
from ..training.config import TrainingConfig
from ..training.trainer import ContinualTrainer, TaskReport
from ..utils.settings import Weight, checked, refuse_unknown
from .inputs import list_data, read_data, read_settings
from .learn_output import Validation, show_plan, show_result
from .models import accelerator_for, new_model, saved_model

logger = logging.getLogger(__name__)

CHECKPOINTS = ".checkpoints"


def learn(options: Namespace) -> None:
    folder = Path(options.model).expanduser()
    settings = read_settings(options)
    if checked("--max-drop", options.max_drop, Weight | None) is not None and not options.validation:
        raise ValueError("--max-drop needs --validation, on which to measure the drop.")
    refuse_occupied(folder)
    saved = open_folder(folder).manifest if holds_model(folder) else None
    method = saved.method if saved else settings.get("method", DEFAULT_METHOD)
    config_class = method_named(checked("method", settings.get("method", method), str)).config_class
    refuse_unknown("setting", settings, ["base", "method", *config_class.field_names(), *TrainingConfig.field_names()])
    training = {name: settings.pop(name) for name in TrainingConfig.field_names() if name in settings}
    config = TrainingConfig(**{"checkpoint_dir": folder / CHECKPOINTS, **training})
    accelerator = _accelerator(options)
    listing = list_data(options, options.data, options.split or TRAINING_SPLITS)
    created = None if saved else new_model(settings)  # a mistake up to here leaves no folder behind
    so_far = saved or created
    assert so_far is not None
    images = check_images(listing, options.skip_unreadable, so_far.preprocessing)
    refuse_lookalikes(images.class_names, known=so_far.class_names)
    held_out = _read_validation(options, so_far.preprocessing, so_far.class_names, images)

    # The lock spans loading to saving, so that a second command builds on this one's task.
    with locked(folder) if accelerator.is_main_process and not options.dry_run else nullcontext():
        accelerator.wait_for_everyone()
        model = created if created and not holds_model(folder) else saved_model(folder, settings)
        if any(new_among(images, model.state)):
            name_for_task(model.task_names, options.name)
        if accelerator.is_main_process:
            show_plan(options, listing, images, model.class_names, accelerator.device)
        if options.dry_run:
            return
        report, validation = _train(ContinualTrainer(model, config, accelerator), images, held_out, options)
        objection = _objection(validation, options.max_drop)
        is_saved = bool(report.images) and not objection
        if is_saved:
            model.save_pretrained(folder)
        if accelerator.is_main_process:
            remove_checkpoints(folder / CHECKPOINTS)
            show_result(options, model, report, validation, is_saved=is_saved)
    accelerator.end_training()
    if objection:
        raise ValueError(objection)


def _accelerator(options: Namespace) -> Accelerator:
    if not options.tracker or options.dry_run:
        return accelerator_for(options)
    accelerator = accelerator_for(options, log_with=options.tracker, project_dir=options.log_dir)
    if not accelerator.log_with:
        raise ValueError(f"The tracker {options.tracker} is not installed.")
    accelerator.init_trackers(Path(options.model).resolve().name)
    return accelerator


def _read_validation(
    options: Namespace, preprocessing: Preprocessing, classes: list[str], images: LabelledImages
) -> LabelledImages | None:
    """Whatever would stop the evaluation after training must stop us before it."""
    if not options.validation:
        return None
    # Contests number their training and test images alike, so the training images' folder must not serve here.
    own_options = Namespace(**vars(options) | {"image_folder": options.validation_image_folder})
    held_out = read_data(own_options, options.validation, EVALUATION_SPLITS, preprocessing)
    names = [*classes, *images.class_names]
    refuse_lookalikes(held_out.class_names, known=names)
    if set(names).isdisjoint(held_out.class_names):
        raise ValueError(f"{options.validation} has none of the model's classes, nor of the new task's.")
    unguarded = set(classes).difference(held_out.class_names)
    if options.max_drop is not None and unguarded:
        if unguarded == set(classes):
            raise ValueError(f"--max-drop guards the earlier classes, and {options.validation} has none of them.")
        logger.warning(
            "--max-drop cannot guard %d class(es) with no images, such as %r.", len(unguarded), min(unguarded)
        )
    return held_out


def _train(
    trainer: ContinualTrainer, images: LabelledImages, held_out: LabelledImages | None, options: Namespace
) -> tuple[TaskReport, Validation]:
    model = trainer.model

    def validate(classes: list[str] | None) -> EvaluationReport | None:
        if held_out is None or set(held_out.class_names).isdisjoint(model.class_names):
            return None
        return trainer.evaluate(held_out, classes)

    if not any(new_among(images, model.state)):  # as when the command is run again after it has saved
        unchanged = validate(None)
        report = TaskReport("", [], [], images=0, steps=0, seconds=0.0, losses={}, known_images=len(images))
        return report, Validation(unchanged, unchanged)
    before = validate(model.class_names)  # named, so that the new classes are left out without a warning
    report = trainer.train_task(images, options.name, same_classes=options.same_classes)
    return report, Validation(before, validate(None))


def _objection(validation: Validation, max_drop: float | None) -> str | None:
    drops = {name: -change for name, change in validation.changes().items()}
    over = [name for name, drop in drops.items() if max_drop is not None and drop > max_drop]
    if not over:
        return None
    return (
        f"Nothing was saved: {len(over)} earlier class(es) would lose more than --max-drop {max_drop:g} points, "
        f"and {over[0]!r} would lose {drops[over[0]]:.1f}."
    )
