"""`continual-prompts survey`."""

import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from ..data.sources.unlabelled import files_of, list_unlabelled
from ..model import AutoContinualModel, ContinualModel
from ..reports.pages import page_path
from ..reports.survey_page import summary_of, write_survey_page
from ..survey.findings import Survey
from .models import accelerator_for, name_device, opened_model
from .output import Row, show

SHOWN_GROUPS = 20


def survey(options: Namespace) -> None:
    page = page_path(options.report) if options.report else None
    images = list_unlabelled(options.data, options.split, options.image_column, options.image_folder)
    model = _model(options)
    found = model.survey(images, options.budget)
    name_device(model)
    _show(options, found)
    if page:
        write_survey_page(found, page, title=f"Survey of {Path(options.data).resolve().name}")
        print(f"Open {page} in a browser to name the groups.", file=sys.stderr)


def _model(options: Namespace) -> ContinualModel:
    if options.preset is None:
        return opened_model(options)
    if Path(options.model).expanduser().exists():
        raise ValueError(f"{options.model} exists. --preset is for a model that has yet to be created.")
    return AutoContinualModel.from_preset(options.preset).to(accelerator_for(options).device)


def _show(options: Namespace, found: Survey) -> None:
    files = files_of(found.images)
    if options.format != "table":
        document = {name: value for name, value in vars(found).items() if name != "images"} | {"files": files}
        show(options.format, document, _rows(found, files))
        return
    groups = [
        {"group": number + 1, "images": len(group), "nearest class": nearest, "most typical": files[group[0]]}
        for number, (group, nearest) in enumerate(zip(found.groups, found.nearest_classes, strict=True))
    ]
    show("table", None, groups[:SHOWN_GROUPS], "\n".join(summary_of(found)))
    if len(groups) > SHOWN_GROUPS:
        print(f"and {len(groups) - SHOWN_GROUPS} more; --report and --format csv have all")
    for heading, rows in [
        ("These look different now:", [{"class": name} for name in found.drifted]),
        ("Most worth labelling:", [{"file": files[position]} for position in found.to_label]),
    ]:
        show("table", None, rows, f"\n{heading}" if rows else "")


def _rows(found: Survey, files: list[str]) -> list[Row]:
    """One for each image. Groups and picks count from 1."""
    columns: dict[str, dict[int, object]] = {
        "known": dict(found.known),
        "group": _by_position(range(1, len(found.groups) + 1), found.groups),
        "nearest_class": _by_position(found.nearest_classes, found.groups),
        "to_label": {one: number + 1 for number, one in enumerate(found.to_label)},
        "copy_of": {one: files[first] for first, *others in found.copies for one in others},
        "drifted": _by_position(found.drifted, found.drifted_images),
        "unreadable": dict.fromkeys(found.unreadable, True),
    }
    return [
        {"file": file} | {name: cells.get(position) for name, cells in columns.items()}
        for position, file in enumerate(files)
    ]


def _by_position(values: Iterable[object], groups: list[list[int]]) -> dict[int, object]:
    return {position: value for value, group in zip(values, groups, strict=True) for position in group}
