"""An evaluation as one HTML page, which needs no other file and runs no script."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import PurePath

from ..data.labelled import LabelledImages
from ..evaluation.report import Coverage, EvaluationReport, WrongAnswer
from .coverage_plot import coverage_plot
from .page import page

PICTURES = 48
PICTURE_SIZE = (200, 160)
OPEN_ROWS = 15  # of a table; the rest unfold
MOST_ROWS = 2000

TASK_ROWS = "A task's row counts all images of its classes, wherever they came from."
_COVERAGE = "A higher threshold gives fewer images a label, and fewer of those labels are wrong."
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1, figcaption, td { overflow-wrap: anywhere }
h2 { margin: 1.8em 0 .3em; font-size: 20px }
p { margin: .3em 0 .8em; color: #4a5565 }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(165px, 1fr)); gap: 1.2em 1em }
figure { margin: 0; font-size: 13px; line-height: 1.35 }
img { width: 100%; height: 130px; object-fit: contain; background: #eef1f5; border-radius: 4px }
figcaption > * { display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 2; overflow: hidden }
figcaption b { color: #b42346; font-weight: 600 }
small { color: #6b7686 }
table { border-collapse: collapse; table-layout: fixed; width: 100%; max-width: 820px; font-size: 13px }
th, td { font-variant-numeric: tabular-nums; padding: .35em .6em; border-bottom: 1px solid #d5dae1; text-align: left }
th { border-color: #1c2430 }
.number { text-align: right; width: 6em }
summary { margin: .5em 0; color: #2563eb; cursor: pointer }
svg { width: 100%; max-width: 640px; font-size: 13px }
"""


def summary_of(report: EvaluationReport) -> list[str]:
    """The main figures, in sentences."""
    low, high = report.interval
    lines = [
        f"Accuracy {report.accuracy:.1%} on {report.images} images: {report.right} right and {len(report.errors)} "
        f"wrong. The 95% interval is {low:.1%} to {high:.1%}."
    ]
    if point := report.calibrated:
        counted = ", counting any label for an image of another class" if report.unknown_classes else ""
        lines.append(
            f"The saved threshold labels {point.coverage:.1%} of them, with {point.error:.1%} errors{counted}."
        )
    if report.learned_images:
        lines.append(f"The model has learned {report.learned_images} of these scenes, which flatters it.")
    if report.repeated_images:
        lines.append(f"Left out: {report.repeated_images} more image(s) of the same scenes.")
    if report.unknown_classes:
        lines.append(
            f"Left out of the accuracy: the images of {len(report.unknown_classes)} class(es) that it has not learned."
        )
    return lines


def evaluation_page(report: EvaluationReport, images: LabelledImages, model: str, column: str | None) -> bytes:
    confusions = [(one.label, one.answer, one.images, report.images_per_class[one.label]) for one in report.confusions]
    errors = [(one.file, one.label, one.answer, one.score) for one in report.errors]
    sections = [
        _section("The worst errors", "The mistakes of which the model was surest.", _gallery(report.errors, images)),
        _section(
            "Confusions", "The most frequent first.", _table(("class", "taken for", "images", "out of"), confusions)
        ),
        _section("Coverage against error", _COVERAGE, _coverage(report.coverage_curve, report.calibrated)),
        _section(f"By {column}", "The worst first.", _accuracies(column, report.per_group, report.images_per_group)),
        _section("By class", "The worst first.", _accuracies("class", report.per_class, report.images_per_class)),
        _section("By task", TASK_ROWS, _accuracies("task", report.per_task, report.images_per_task)),
        _section("Every wrong image", "The surest first.", _table(("file", "class", "taken for", "score"), errors)),
    ]
    summary = f"<p>{escape(' '.join(summary_of(report)))}</p>\n"
    return page(f"{model} on {images.name}", _STYLE, summary + "".join(sections))


def _section(heading: str, caption: str, content: str) -> str:
    return content and f"<h2>{escape(heading)}</h2>\n<p>{caption}</p>\n{content}\n"


def _gallery(errors: Sequence[WrongAnswer], images: LabelledImages) -> str:
    indices = {row: index for index, row in enumerate(images.rows)}
    figures = "".join(_figure(error, _thumbnail(images, indices[error.row])) for error in errors[:PICTURES])
    return figures and f"<main>\n{figures}</main>"


def _figure(error: WrongAnswer, thumbnail: str) -> str:
    return (
        f'<figure><img alt="" src="data:image/jpeg;base64,{thumbnail}"><figcaption>'
        f"<span><bdi>{escape(error.label)}</bdi></span>"
        f"<b>{error.score:.0%} for <bdi>{escape(error.answer)}</bdi></b>"
        f'<small title="{escape(error.file)}">{escape(PurePath(error.file).name)}</small></figcaption></figure>\n'
    )


def _thumbnail(images: LabelledImages, index: int) -> str:
    frames = images.frames(index)
    picture = frames[len(frames) // 2].copy()
    picture.thumbnail(PICTURE_SIZE)
    content = io.BytesIO()
    picture.save(content, "jpeg", quality=80)
    return base64.b64encode(content.getvalue()).decode()


def _coverage(curve: Sequence[Coverage], calibrated: Coverage | None) -> str:
    nearest = (min(curve, key=lambda point: abs(point.coverage - share)) for share in (1, 0.95, 0.9, 0.8, 0.7, 0.5))
    rows = [(f"{point.threshold:.3f}", point.coverage, point.error) for point in dict.fromkeys(nearest)]
    return coverage_plot(curve, calibrated) + _table(("threshold", "coverage", "error"), rows)


def _accuracies(heading: str | None, accuracies: Mapping[str, float], counts: Mapping[str, int]) -> str:
    rows = [(name, share, round(share * counts[name]), counts[name]) for name, share in accuracies.items()]
    return _table((heading or "", "accuracy", "right", "images"), sorted(rows, key=lambda row: row[1]))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    if not rows:
        return ""
    kinds = ["" if isinstance(cell, str) else ' class="number"' for cell in rows[0]]

    def line(tag: str, cells: Iterable[object]) -> str:
        texts = (f"{cell:.1%}" if isinstance(cell, float) else escape(str(cell)) for cell in cells)
        return "".join(["<tr>", *(f"<{tag}{kind}>{text}" for kind, text in zip(kinds, texts, strict=True)), "\n"])

    def table(part: Sequence[Sequence[object]]) -> str:
        return f"<table>\n{line('th', header)}{''.join(line('td', row) for row in part)}</table>"

    if len(rows) <= OPEN_ROWS:
        return table(rows)
    more = f"{len(rows) - OPEN_ROWS:,} more"
    if len(rows) > MOST_ROWS:
        more = f"{MOST_ROWS - OPEN_ROWS:,} more of {len(rows):,}; --format json has all"
    return f"{table(rows[:OPEN_ROWS])}<details><summary>{more}</summary>{table(rows[OPEN_ROWS:MOST_ROWS])}</details>"
