"""`continual-prompts rename`, `retire` and `undo`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..data.names import clean_name
from ..model import AutoContinualModel, ContinualModel
from ..storage.folder import locked, open_folder
from .output import show


def rename(options: Namespace) -> None:
    with _changing(options) as model:
        merges = clean_name(options.new_name) in {*model.class_names} - {clean_name(options.name)}
        model.rename_class(options.name, options.new_name)
    show_change(
        options,
        model,
        ("Merged {!r} into {!r}." if merges else "Renamed {!r} to {!r}.").format(options.name, options.new_name),
    )


def retire(options: Namespace) -> None:
    with _changing(options) as model:
        model.retire_class(options.name)
    show_change(options, model, f"Retired {options.name!r}.")


def undo(options: Namespace) -> None:
    with _changing(options) as model:
        names = model.task_names
        model.undo_task()
    show_change(options, model, f"Undid {names[-1]}.")


@contextmanager
def _changing(options: Namespace) -> Iterator[ContinualModel]:
    folder = Path(options.model).expanduser()
    open_folder(folder)  # a mistyped name must not become a folder
    with locked(folder):
        model = AutoContinualModel.from_pretrained(folder)
        yield model
        model.save_pretrained(folder)


def show_change(options: Namespace, model: ContinualModel, change: str) -> None:
    document = {"class_names": model.class_names, "task_names": model.task_names}
    rows = [{"class": name} for name in model.class_names] if options.format == "csv" else []
    counts = f"{options.model} has {len(model.class_names)} class(es) from {len(model.task_names)} task(s)."
    show(options.format, document, rows, f"{change} {counts}")
