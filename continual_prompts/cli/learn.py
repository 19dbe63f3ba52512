"""`continual-prompts learn`."""

import math
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..data.loading import check_images
from ..data.sources.listing import Listing
from ..data.sources.splits import EVALUATION_SPLITS, TRAINING_SPLITS
from ..evaluation.report import Validation
from ..learning.active_task import HeldOutAccuracy
from ..learning.every_task import EXPLANATIONS
from ..learning.plan import TaskPlan
from ..learning.records import name_for_task
from ..methods import DEFAULT_METHOD
from ..methods.presets import DEFAULT_PRESET, preset_settings
from ..methods.registry import method_for, method_named
from ..reports.comparison_page import change_of
from ..storage.folder import holds_model, locked, open_folder, refuse_occupied
from ..storage.manifest import Manifest
from ..trainer import ContinualTrainer, DropError, TaskReport, check_validation
from ..training.checkpoint import remove_checkpoints
from ..training.config import TrainingConfig
from ..utils.devices import described
from ..utils.settings import checked, refuse_unknown
from .compare import document_of
from .inputs import list_data, read_data, read_settings
from .models import accelerator_for, new_model, saved_model
from .output import Row, show

CHECKPOINTS = ".checkpoints"
SHOWN_ROWS = 20  # of a list that is not what the command was run for


def learn(options: Namespace) -> None:
    folder = Path(options.model).expanduser()
    settings = read_settings(options)
    refuse_occupied(folder)
    saved = open_folder(folder).manifest if holds_model(folder) else None
    settings = _with_preset(settings, options, saved)
    method = saved.method if saved else settings.get("method", DEFAULT_METHOD)
    config_class = method_named(checked("method", settings.get("method", method), str)).config_class
    known = ["preset", "base", "method", *config_class.field_names(), *TrainingConfig.field_names()]
    refuse_unknown("setting", settings, known)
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
    held_out = None
    if options.validation:
        held_out = read_data(reading, options.validation, EVALUATION_SPLITS, so_far.preprocessing)
    check_validation(held_out, so_far.class_names, images.class_names, options.max_drop)

    # The lock spans loading to saving, so that a second command builds on this one's task.
    with locked(folder) if accelerator.is_main_process and not options.dry_run else nullcontext():
        accelerator.wait_for_everyone()
        model = created if created and not holds_model(folder) else saved_model(folder, settings)
        trainer = ContinualTrainer(model, config, accelerator)
        plan = trainer.plan_task(images)
        name = name_for_task(model.task_names, options.name if plan.images else None)
        if accelerator.is_main_process:
            _show_plan(options, listing, plan, trainer)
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
            _show_report(options, plan, report, is_saved=is_saved)
    accelerator.end_training()
    if refusal:
        raise refusal


def _with_preset(settings: dict[str, Any], options: Namespace, saved: Manifest | None) -> dict[str, Any]:
    """A new model gets the default preset, unless it is given a base or a method. Flags win over the file."""
    is_flagged = {name: getattr(options, name) is not None for name in ("preset", "base", "method")}
    chosen = [name for name in ("base", "method") if name in settings]
    if "preset" in settings and chosen:
        if is_flagged["preset"] == any(is_flagged[name] for name in chosen):
            raise ValueError(f"A preset has its own {chosen[0]}. Give one or the other.")
        losers = chosen if is_flagged["preset"] else ["preset"]
        settings = {name: value for name, value in settings.items() if name not in losers}
    name = settings.pop("preset", None if saved or chosen else DEFAULT_PRESET)
    if name is None:
        return settings
    settings = preset_settings(name) | settings
    wanted = (settings["base"], settings["method"], settings["image_size"])
    if saved and (saved.base.name, saved.method, saved.preprocessing.size) != wanted:
        raise ValueError(f"{options.model} was not created with the preset {name}, and keeps its base. Leave it out.")
    return settings


def _accelerator(options: Namespace) -> Accelerator:
    if not options.tracker or options.dry_run:
        return accelerator_for(options)
    accelerator = accelerator_for(options, log_with=options.tracker, project_dir=options.log_dir)
    if not accelerator.log_with:
        raise ValueError(f"The tracker {options.tracker} is not installed.")
    accelerator.init_trackers(Path(options.model).resolve().name)
    return accelerator


def _show_plan(options: Namespace, listing: Listing, plan: TaskPlan, trainer: ContinualTrainer) -> None:
    """How the data was understood. It is the result of a dry run, and otherwise goes to standard error."""
    images = plan.given
    counts = Counter(images.labels)
    known = set(plan.before.class_names)
    rows = [
        {"class": name, "images": counts[name], "status": "returning" if name in known else "new"}
        for name in images.class_names
    ]
    unreadable = len(listing.labels) - len(images)
    left_out = [*listing.left_out, *([f"{unreadable} unreadable image(s)"] if unreadable else [])]
    model = trainer.model
    setup: dict[str, Any] = {"base": model.method.backbone.name, "method": method_for(model.config).name}
    setup |= {"image_size": model.preprocessing.size, "device": described(model.device)}
    lines = [
        f"data:     {options.data}, read as {listing.layout}",
        f"found:    {len(images)} image(s) in {len(rows)} class(es)",
        *(f"left out: {one}" for one in left_out[:SHOWN_ROWS] or ["nothing"]),
        *([f"left out: {len(left_out) - SHOWN_ROWS} more"] if len(left_out) > SHOWN_ROWS else []),
        f"base:     {setup['base']}, at {setup['image_size']} px, with the method {setup['method']}",
        f"device:   {setup['device']}",
    ]
    if options.dry_run:
        document = {"layout": listing.layout, "images": len(images), "classes": rows, "left_out": left_out}
        expected = trainer.forecast(plan)
        steps = f"{expected.steps} step(s)" if expected.steps else "no steps, so the features stay as they are"
        lines.append(f"training: {steps}, and about {_duration(expected.seconds)} in all")
        _show_with_summary(options, document | setup | asdict(expected), rows, lines)
        return
    with redirect_stdout(sys.stderr):
        show("table", None, rows[:SHOWN_ROWS], "\n".join(lines))
        print(f"and {len(rows) - SHOWN_ROWS} more; --dry-run lists all\n" if len(rows) > SHOWN_ROWS else "")


def _show_with_summary(options: Namespace, document: Any, rows: Sequence[Row], lines: Sequence[str]) -> None:
    if options.format == "csv":  # which has no place for a sentence
        with redirect_stdout(sys.stderr):
            show("table", None, [], "\n".join(lines))
    show(options.format, document, rows, "\n".join(lines))


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 90 else f"{seconds / 60:.0f} min"


def _show_report(options: Namespace, plan: TaskPlan, report: TaskReport, *, is_saved: bool) -> None:
    status = dict.fromkeys(report.new_classes, "new") | dict.fromkeys(report.returning_classes, "returning")
    rows: list[Row] = [{"class": name, "status": kind} for name, kind in status.items()]
    document: dict[str, Any] = asdict(replace(report, validation=None)) | {"saved": is_saved}
    classes = [*plan.before.class_names, *report.new_classes]
    counts = f"{options.model} has {len(classes)} class(es) from {len(plan.before.task_names) + is_saved} task(s)."
    lines = [_outcome(report, counts, is_saved=is_saved)]
    if report.held_out:
        lines.append(_held_out_line(report.held_out, has_adapted=report.adaptation == "adapted"))
    if validation := report.validation:
        rows = _validation_rows(options.format, classes, status, validation)
        document["validation"] = {
            "before": validation.before.per_class if validation.before else {},
            "after": validation.after.per_class,
            "accuracy_before": validation.before and validation.before.accuracy,
            "accuracy_after": validation.after.accuracy,
            "changes": validation.changes,
            "comparison": validation.comparison and document_of(validation.comparison),
        }
        lines += _validation_lines(validation)
    _show_with_summary(options, document, rows, lines)
    if (suspects := report.suspect_labels) and options.format != "json":
        rows = [
            {"label": one.label, "may be": one.suggestion, "reason": one.reason, "file": one.file} for one in suspects
        ]
        advice = _advice(options, plan, is_saved=is_saved)
        with redirect_stdout(sys.stdout if options.format == "table" else sys.stderr):
            show("table", None, rows, f"\n{len(rows)} label(s) look wrong, likeliest first. {advice}")


def _outcome(report: TaskReport, counts: str, *, is_saved: bool) -> str:
    if not report.images:
        known = f"all {report.known_images} images are known under these labels"
        return f"Nothing is new: {known}, so nothing changed. {counts}"
    if not is_saved:
        return f"Tried {report.name} on {report.images} images, and did not save it."
    outcome = f"Learned {report.name} from {report.images} images in {report.seconds:.0f} s."
    if report.known_images:
        outcome += f" {report.known_images} more were repeats of known images, and did not count again."
    if report.adaptation:
        outcome += f" {EXPLANATIONS[report.adaptation]}"
    return f"{outcome} {counts}"


def _held_out_line(held_out: HeldOutAccuracy, *, has_adapted: bool) -> str:
    """With counts, since on so few images a gain of several points may be one image."""
    after, before = (
        f"{accuracy:.0%} ({accuracy * held_out.images:.0f} right)"
        for accuracy in (held_out.accuracy, held_out.without_adapting)
    )
    unadapted = f", and {before} without adapting" if has_adapted else ""
    return f"Accuracy on {held_out.images} held-out images of this task: {after}{unadapted}."


def _validation_lines(validation: Validation) -> list[str]:
    after = validation.after
    lines = [f"Validation accuracy: {after.accuracy:.1%} overall, on {after.images} images."]
    if validation.earlier:
        lines.append(change_of("The earlier classes", validation.earlier))
    if after.learned_images:
        lines.append(f"The model has learned {after.learned_images} of these images, which flatters it.")
    return lines


def _validation_rows(form: str, classes: Sequence[str], status: dict[str, str], validation: Validation) -> list[Row]:
    changes = validation.changes
    return [
        {
            "class": name,
            "status": status.get(name, "earlier"),
            "before": validation.before and validation.before.per_class.get(name),
            "after": validation.after.per_class.get(name),
            "change": f"{changes[name]:+z.1f}" if form == "table" and name in changes else changes.get(name),
            "images": validation.after.images_per_class.get(name, 0),
        }
        for name in dict.fromkeys([*changes, *classes])
    ]


def _advice(options: Namespace, plan: TaskPlan, *, is_saved: bool) -> str:
    if not is_saved:
        return "Correct them in the data, and learn again."
    if not plan.before.is_editable:
        return "To correct them, undo the task, change the data and learn again."
    return f"Correct one with: continual-prompts correct {options.model} LABEL FILE"
