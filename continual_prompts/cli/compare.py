"""`continual-prompts compare`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from .. import several
from ..data.labelled import LabelledImages
from ..data.loading import heap_for
from ..data.names import NoLabelsError
from ..data.sources.splits import EVALUATION_SPLITS
from ..data.sources.unlabelled import list_unlabelled
from ..evaluation.comparison import Comparison
from ..model import ContinualModel
from ..reports.comparison_page import summary_of, write_comparison_page
from ..reports.pages import page_path
from .inputs import read_data
from .models import accelerator_for, loaded, name_device
from .output import Row, show


def compare(options: Namespace) -> None:
    page = page_path(options.report) if options.report else None
    device = accelerator_for(options).device
    first, second = (loaded(place, options.base, device) for place in (options.first, options.second))
    comparison = several.compare(first, second, _data(options, first))
    name_device(first)
    names = [Path(place).resolve().name for place in (options.first, options.second)]
    names = names if names[0] != names[1] else [options.first, options.second]
    rows = _image_rows(comparison)
    show(options.format, document_of(comparison), rows, "\n".join(summary_of(comparison, names)))
    if options.format == "table" and any(comparison.changes.values()):
        show("table", None, _class_rows(comparison), "\nThe classes that changed, worst first:")
    if page:
        write_comparison_page(comparison, page, names=names)


def document_of(comparison: Comparison) -> dict[str, Any]:
    document = {name: value for name, value in vars(comparison).items() if name != "data"}
    document["shared"] = comparison.shared and document_of(comparison.shared)
    return document | {"disagreements": list(map(vars, comparison.disagreements)), "changes": comparison.changes}


def _image_rows(comparison: Comparison) -> list[Row]:
    return [
        {"outcome": outcome, "label": one.label, "a": one.answers[0], "b": one.answers[1], "file": one.file}
        for outcome, own in comparison.by_outcome.items()
        for one in own
    ]


def _class_rows(comparison: Comparison) -> list[Row]:
    return [
        {
            "class": name,
            "a": before,
            "b": after,
            "change": f"{change:+.1f}",
            "images": comparison.images_per_class[name],
        }
        for name, change in comparison.changes.items()
        for before, after in [comparison.per_class[name]]
        if change
    ]


def _data(options: Namespace, model: ContinualModel) -> LabelledImages:
    try:
        return read_data(options, options.data, options.split or EVALUATION_SPLITS, model.preprocessing)
    except NoLabelsError:
        images = list_unlabelled(options.data, options.split, options.image_column, options.image_folder)
        return heap_for(model.preprocessing, images, skip_unreadable=options.skip_unreadable)
