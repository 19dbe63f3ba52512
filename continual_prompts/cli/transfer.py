"""The commands that make a new model of others: `combine` and `move`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from .. import several
from ..data.images.inputs import ImageSource
from ..data.sources.unlabelled import list_unlabelled
from ..model import ContinualModel
from ..storage.folder import holds_model, refuse_occupied
from ..training.config import TrainingConfig
from .models import accelerator_for, loaded, name_device
from .output import show_result


def combine(options: Namespace) -> None:
    folder = _new_folder(options.output)
    images = _images(options)
    device = accelerator_for(options).device
    models = [loaded(place, options.base, device) for place in options.models]
    _save(options, several.combine(models, images, same_classes=options.same_classes), folder, "Combined")


def move(options: Namespace) -> None:
    folder = _new_folder(options.output)
    images = _images(options)
    config = TrainingConfig(epochs=options.epochs, seed=options.seed)
    accelerator = accelerator_for(options)
    model = loaded(options.model, options.old_base, accelerator.device)
    moved = model.move_to(options.base, images, options.image_size, config=config, accelerator=accelerator)
    _save(options, moved, folder, "Moved")


def _new_folder(name: str) -> Path:
    folder = Path(name).expanduser()
    if holds_model(folder):
        raise FileExistsError(f"{folder} holds a model already. The result needs a new or empty folder.")
    refuse_occupied(folder)
    return folder


def _images(options: Namespace) -> Sequence[ImageSource] | None:
    if options.images is None:
        return None
    return list_unlabelled(options.images, options.split, options.image_column, options.image_folder)


def _save(options: Namespace, model: ContinualModel, folder: Path, verb: str) -> None:
    name_device(model)
    model.save_pretrained(folder)
    base, size = model.method.backbone.name, model.preprocessing.size
    result: dict[str, object] = {"folder": str(folder), "base": base, "image_size": size}
    result |= {"classes": len(model.class_names), "tasks": len(model.task_names)}
    barely_shown = model.barely_shown_classes
    result["barely_shown_classes"] = barely_shown if options.format == "json" else len(barely_shown)
    summary = (
        f"{verb} {result['classes']} class(es) from {result['tasks']} task(s) into {folder}, on {base} at {size} px."
    )
    show_result(options.format, result, summary)
