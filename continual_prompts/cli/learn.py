"""`continual-prompts learn`."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from accelerate import Accelerator

from ..data.loading import check_images
from ..data.sources.splits import EVALUATION_SPLITS, TRAINING_SPLITS
from ..evaluation.validation import check_validation
from ..learning.records import name_for_task
from ..methods import DEFAULT_METHOD
from ..methods.registry import method_named
from ..storage.folder import holds_model, locked, open_folder, refuse_occupied
from ..training.checkpoint import remove_checkpoints
from ..training.config import TrainingConfig
from ..training.trainer import ContinualTrainer, DropError
from ..utils.settings import checked, refuse_unknown
from .inputs import list_data, read_data, read_settings
from .learn_output import show_plan, show_report
from .models import accelerator_for, new_model, saved_model

CHECKPOINTS = ".checkpoints"


def learn(options: Namespace) -> None:
    folder = Path(options.model).expanduser()
    settings = read_settings(options)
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
    # Contests number their training and test images alike, so the training images' folder must not serve here.
    reading = Namespace(**vars(options) | {"image_folder": options.validation_image_folder})
    held_out = options.validation and read_data(reading, options.validation, EVALUATION_SPLITS, so_far.preprocessing)
    check_validation(held_out, so_far.class_names, images.class_names, options.max_drop)

    # The lock spans loading to saving, so that a second command builds on this one's task.
    with locked(folder) if accelerator.is_main_process and not options.dry_run else nullcontext():
        accelerator.wait_for_everyone()
        model = created if created and not holds_model(folder) else saved_model(folder, settings)
        trainer = ContinualTrainer(model, config, accelerator)
        plan = trainer.plan_task(images)
        name = name_for_task(model.task_names, options.name if plan.images else None)
        if accelerator.is_main_process:
            show_plan(options, listing, plan, accelerator.device)
        if options.dry_run:
            return
        refusal = None
        try:
            guards = {"same_classes": options.same_classes, "validation": held_out, "max_drop": options.max_drop}
            report = trainer.train_task(plan, name, **guards)
        except DropError as error:
            refusal = error
            report = error.report
        is_saved = bool(report.images) and not refusal  # nothing is new if the command is run again after it has saved
        if is_saved:
            model.save_pretrained(folder)
        if accelerator.is_main_process:
            remove_checkpoints(folder / CHECKPOINTS)
            show_report(options, plan, report, is_saved=is_saved)
    accelerator.end_training()
    if refusal:
        raise refusal


def _accelerator(options: Namespace) -> Accelerator:
    if not options.tracker or options.dry_run:
        return accelerator_for(options)
    accelerator = accelerator_for(options, log_with=options.tracker, project_dir=options.log_dir)
    if not accelerator.log_with:
        raise ValueError(f"The tracker {options.tracker} is not installed.")
    accelerator.init_trackers(Path(options.model).resolve().name)
    return accelerator
