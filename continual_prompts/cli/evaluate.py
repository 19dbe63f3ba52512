"""`continual-prompts evaluate` and `calibrate`."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from ..data.sources.listing import read_column
from ..data.sources.splits import EVALUATION_SPLITS
from ..evaluation.report import EvaluationReport
from ..reports.pages import TASK_ROWS, page_path, summary_of, write_evaluation_page
from ..trainer import ContinualTrainer
from .inputs import read_data
from .models import accelerator_for, changed_model, name_device, opened_model
from .output import Row, show, show_result

SHOWN_CONFUSIONS = 10


def evaluate(options: Namespace) -> None:
    page = page_path(options.report) if options.report else None
    split = options.split or EVALUATION_SPLITS
    reading = (options.image_column, options.image_folder, options.label_column)
    groups = read_column(options.data, options.by, split, *reading) if options.by else None
    trainer = ContinualTrainer(opened_model(options), accelerator=accelerator_for(options))
    images = read_data(options, options.data, split, trainer.model.preprocessing)
    report = trainer.evaluate(images, by=groups)
    if trainer.accelerator.is_main_process:
        name_device(trainer.model)
        _show(options, report)
        if page:
            title = f"{Path(options.model).resolve().name} on {images.name}"
            write_evaluation_page(report, images, page, title=title, by=options.by)
    trainer.accelerator.end_training()


def calibrate(options: Namespace) -> None:
    with changed_model(options) as model:
        images = read_data(options, options.data, options.split or EVALUATION_SPLITS, model.preprocessing)
        report = model.calibrate(images, options.max_error)
    name_device(model)
    lines = [
        f"Saved the threshold {report.threshold:.3f}, for at most {100 * report.max_error:g}% errors.",
        f"Coverage: {report.coverage:.1%} of the {report.images - report.unknown_images} images of taught classes get "
        f"a label. {report.error:.1%} of all labels are wrong.",
    ]
    if report.unknown_images:
        lines.append(f"Of {report.unknown_images} images of other classes, {report.unknown_accepted} still get one.")
    lines.append("predict now uses it. After any change of the model, calibrate again to renew the promise.")
    show_result(options.format, asdict(report), "\n".join(lines))


def _show(options: Namespace, report: EvaluationReport) -> None:
    summary = [*summary_of(report), TASK_ROWS]
    show(options.format, asdict(report), _accuracy_rows(report, options.by), "\n".join(summary))
    if options.format == "table" and report.errors:
        confusions = [asdict(confusion) for confusion in report.confusions[:SHOWN_CONFUSIONS]]
        show("table", None, confusions, "\nThe most confused pairs:")
        errors = [
            {"label": one.label, "answer": one.answer, "score": one.score, "file": one.file} for one in report.errors
        ]
        show("table", None, errors, "\nEvery wrong image, the surest first:")


def _accuracy_rows(report: EvaluationReport, column: str | None) -> list[Row]:
    scopes = [
        ("all", {"": report.accuracy}, {"": report.images}),
        ("classifier", report.per_classifier, dict.fromkeys(report.per_classifier, report.images)),
        (f"by {column}", report.per_group, report.images_per_group),
        ("task", report.per_task, report.images_per_task),
        ("class", report.per_class, report.images_per_class),
    ]
    return [
        {"scope": scope, "name": name, "accuracy": share, "right": round(share * counts[name]), "images": counts[name]}
        for scope, accuracies, counts in scopes
        for name, share in accuracies.items()
    ]
