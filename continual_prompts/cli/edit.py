"""The commands that edit a model with no training."""

import logging
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.loading import check_images, unlabelled_images
from ..data.names import clean_name
from ..data.sources.folders import sources_in
from ..data.sources.listing import list_images
from ..editing.corrections import MendingReport
from ..model import ContinualModel
from ..storage.folder import holds_model, locked, refuse_occupied
from ..training.config import TrainingConfig
from .inputs import read_settings
from .models import changed_model, name_device, new_model, saved_model
from .output import show

logger = logging.getLogger(__name__)

_HUB = "Copies of the model and its earlier Hub commits still hold all of it."
NEW_MODEL = {"method": "protps", "classifier": "gaussian", "base": "google/siglip-base-patch16-224"}


def rename(options: Namespace) -> None:
    with changed_model(options) as model:
        classes = len(model.class_names)
        model.rename_class(options.name, options.new_name)
    change = "Merged {!r} into {!r}." if len(model.class_names) < classes else "Renamed {!r} to {!r}."
    _show(options, model, change.format(options.name, options.new_name))


def retire(options: Namespace) -> None:
    with changed_model(options) as model:
        model.retire_class(options.name)
    _show(options, model, f"Retired {options.name!r}.")


def undo(options: Namespace) -> None:
    with changed_model(options) as model:
        last = model.task_names[-1:]
        classes = model.class_names
        if options.task is None:
            model.undo_task()
        else:
            model.remove_task(options.task)
    if options.task is None or clean_name(options.task) in last:
        change = f"Undid {last[0]}."
        note = "Its images, prompt and LoRA are gone."
    else:
        change = f"Removed {options.task} from the classifier."
        note = "Its prompts and LoRA stay, since later tasks were trained on top of them."
    if gone := sorted(set(classes).difference(model.class_names)):
        note = f"Classes that went with it: {', '.join(gone)}.\n{note}"
    _show(options, model, change, f"{note} {_HUB}")


def correct(options: Namespace) -> None:
    label = clean_name(options.label)
    pairs = [(file, label) for file in sources_in(Path(name).expanduser() for name in options.images)]
    with changed_model(options) as model:
        images = check_images(list_images(pairs), options.skip_unreadable, model.preprocessing)
        report = model.add_examples(images)
    files = [images.image(index) for index in range(len(images))]
    right = sum(best["label"] == label for (best,) in model.predict(files, threshold=0))
    counts = f"{len(report.added)} added, {len(report.relabelled)} relabelled and {len(report.known)} known already"
    effect = f"The model now gives {right} of these {len(files)} that label."
    if right < len(files):
        effect += " An example counts like any other image of its class, so it can take a few more."
    _show(options, model, f"Images of {label!r}: {counts}.", effect, report)


def forget(options: Namespace) -> int:
    with changed_model(options) as model:
        paths = [Path(name).expanduser() for name in options.images]
        report = model.forget(unlabelled_images(paths, model.preprocessing, options.skip_unreadable))
    change = f"Forgot {len(report.forgotten)} image(s)."
    if report.unknown:
        change += f" The model has not learned {len(report.unknown)}; a resized or edited copy is another image."
    stays = f"Their part in their task's prompts and LoRA stays, until that task is undone. {_HUB}"
    _show(options, model, change, stays if report.forgotten else "", report)
    return 0 if report.forgotten else 1


def add_classes(options: Namespace) -> None:
    folder = Path(options.model).expanduser()
    training = TrainingConfig.field_names()  # which a settings file that also serves `learn` may hold
    settings = {name: value for name, value in read_settings(options).items() if name not in training}
    names = list(dict.fromkeys(map(clean_name, options.names)))
    refuse_occupied(folder)
    created = None
    if not holds_model(folder):  # a mistake here leaves no folder behind
        created = new_model(NEW_MODEL | settings)
        created.add_classes(names, options.name)

    with locked(folder):
        if created and not holds_model(folder):
            model = created
        else:
            model = saved_model(folder, settings)
            model.add_classes(names, options.name)
        model.save_pretrained(folder)
    _show(options, model, f"Added {len(names)} class(es) by name.")


def _show(
    options: Namespace, model: ContinualModel, change: str, note: str = "", report: MendingReport | None = None
) -> None:
    document: dict[str, Any] = {"class_names": model.class_names, "task_names": model.task_names}
    rows = [{"class": name} for name in model.class_names] if options.format == "csv" else []
    if report:
        name_device(model)
        document |= asdict(report)
        outcomes = ("added", "relabelled", "known", "forgotten", "unknown")
        rows = [{"outcome": outcome, "file": file} for outcome in outcomes for file in document[outcome]]
        for heading, names in {"New class": report.new_classes, "Left with no image": report.removed_classes}.items():
            if names:
                change += f" {heading}: {', '.join(names)}."
    counts = f"{options.model} has {len(model.class_names)} class(es) from {len(model.task_names)} task(s)."
    show(options.format, document, rows, f"{change} {counts}\n{note}".strip())
    if note and options.format != "table":  # which has no place for a sentence
        logger.warning("%s", note)
