"""What `learn` shows before it trains, and afterwards."""

import logging
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ..data.labelled import LabelledImages
from ..data.sources.listing import Listing
from ..evaluation.report import EvaluationReport
from ..learning.adaptation import EXPLANATIONS
from ..learning.suspects import SuspectLabel
from ..model import ContinualModel
from ..training.trainer import TaskReport
from ..utils.devices import described
from .output import Row, show

logger = logging.getLogger(__name__)

SHOWN_ROWS = 20  # of a list that is not what the command was run for


@dataclass(frozen=True)
class Validation:
    """On the validation images. None where the model had none of their classes."""

    before: EvaluationReport | None = None
    after: EvaluationReport | None = None

    def per_class(self) -> tuple[dict[str, float], dict[str, float]]:
        return self.before.per_class if self.before else {}, self.after.per_class if self.after else {}

    def changes(self) -> dict[str, float]:
        """Of each earlier class, in percentage points, worst first."""
        before, after = self.per_class()
        changes = {name: round(100 * (after[name] - accuracy), 6) for name, accuracy in before.items()}
        return dict(sorted(changes.items(), key=lambda change: change[1]))


def show_plan(
    options: Namespace, listing: Listing, images: LabelledImages, classes: Sequence[str], device: torch.device
) -> None:
    """How the data was understood. It is the result of a dry run, and otherwise goes to standard error."""
    counts = Counter(images.labels)
    known = set(classes)
    rows = [
        {"class": name, "images": counts[name], "status": "returning" if name in known else "new"}
        for name in images.class_names
    ]
    unreadable = len(listing.labels) - len(images)
    left_out = [*listing.left_out, *([f"{unreadable} unreadable image(s)"] if unreadable else [])]
    lines = [
        f"data:     {options.data}, read as {listing.layout}",
        f"found:    {len(images)} image(s) in {len(rows)} class(es)",
        *(f"left out: {one}" for one in left_out[:SHOWN_ROWS] or ["nothing"]),
        *([f"left out: {len(left_out) - SHOWN_ROWS} more"] if len(left_out) > SHOWN_ROWS else []),
        f"device:   {described(device)}",
    ]
    if options.dry_run:
        document = {"layout": listing.layout, "images": len(images), "classes": rows, "left_out": left_out}
        show(options.format, document | {"device": described(device)}, rows, "\n".join(lines))
        return
    with redirect_stdout(sys.stderr):
        show("table", None, rows[:SHOWN_ROWS], "\n".join(lines))
        print(f"and {len(rows) - SHOWN_ROWS} more; --dry-run lists all\n" if len(rows) > SHOWN_ROWS else "")


def show_result(
    options: Namespace, model: ContinualModel, report: TaskReport, validation: Validation, *, is_saved: bool
) -> None:
    status = dict.fromkeys(report.new_classes, "new") | dict.fromkeys(report.returning_classes, "returning")
    rows: list[Row] = [{"class": name, "status": kind} for name, kind in status.items()]
    document: dict[str, Any] = asdict(report) | {"saved": is_saved}
    lines = [_outcome(options, model, report, is_saved=is_saved)]
    if options.validation:
        rows = _validation_rows(options.format, model.class_names, status, validation)
        before, after = validation.per_class()
        document["validation"] = {
            "before": before,
            "after": after,
            "accuracy_before": validation.before and validation.before.accuracy,
            "accuracy_after": validation.after and validation.after.accuracy,
            "changes": validation.changes(),
        }
        lines += _validation_lines(validation)
    if options.format == "csv" and not report.images:  # which has no place for a sentence
        logger.warning("%s", lines[0])
    show(options.format, document, rows, "\n".join(lines))
    if report.suspect_labels and options.format != "json":
        with redirect_stdout(sys.stdout if options.format == "table" else sys.stderr):
            _show_suspects(report.suspect_labels, _advice(options, model, is_saved=is_saved))


def _outcome(options: Namespace, model: ContinualModel, report: TaskReport, *, is_saved: bool) -> str:
    counts = f"{options.model} has {len(model.class_names)} class(es) from {len(model.task_names)} task(s)."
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


def _validation_lines(validation: Validation) -> list[str]:
    after = validation.after
    if after is None:
        return []
    lines = [f"Validation accuracy: {after.accuracy:.1%} overall, on {after.images} images."]
    if before := validation.before:
        right = sum(after.per_class[name] * images for name, images in before.images_per_class.items())
        lines.append(f"The earlier classes went from {before.accuracy:.1%} to {right / before.images:.1%}.")
    if after.learned_images:
        lines.append(f"The model has learned {after.learned_images} of these images, which flatters it.")
    return lines


def _validation_rows(form: str, classes: Sequence[str], status: dict[str, str], validation: Validation) -> list[Row]:
    before, after = validation.per_class()
    changes = validation.changes()
    counts = validation.after.images_per_class if validation.after else {}
    rows: list[Row] = []
    for name in dict.fromkeys([*changes, *classes]):
        change = changes.get(name)
        rows.append(
            {
                "class": name,
                "status": status.get(name, "earlier"),
                "before": before.get(name),
                "after": after.get(name),
                "change": f"{change:+z.1f}" if form == "table" and change is not None else change,
                "images": counts.get(name, 0),
            }
        )
    return rows


def _advice(options: Namespace, model: ContinualModel, *, is_saved: bool) -> str:
    if not is_saved:
        return "Mend them in the data, and learn again."
    if model.config.classifier != "gaussian":
        return "To mend them, undo the task, change the data and learn again."
    return f"Mend one with: continual-prompts correct {options.model} LABEL FILE"


def _show_suspects(suspects: Sequence[SuspectLabel], advice: str) -> None:
    rows = [{"label": one.label, "may be": one.suggestion, "reason": one.reason, "file": one.file} for one in suspects]
    show("table", None, rows, f"\n{len(rows)} label(s) look wrong, likeliest first. {advice}")
