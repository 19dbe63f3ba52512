"""HTML pages that need no other file. Their words are in templates/.

matplotlib is slow to import, so `plots` is imported only when a page is drawn.
"""

import base64
import io
import json
import os
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ..data.images.pictures import Frames
from ..data.labelled import LabelledImages, file_of
from ..data.loading import load_images
from ..data.sources.splits import EVALUATION_SPLITS
from ..evaluation.report import EvaluationReport, WrongAnswer
from ..storage.files import write_atomically
from .results import BenchmarkResults
from .tables import by_base, data_label, tables_of

THUMBNAILS = 48
THUMBNAIL_SIZE = (200, 160)
TASK_ROWS = "A task's row counts all images of its classes, wherever they came from."

_TEMPLATES = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters["base64"] = lambda content: base64.b64encode(content).decode()
_TEMPLATES.filters["file_name"] = os.path.basename
_TEMPLATES.filters["json"] = json.dumps


def write_benchmark_page(results: BenchmarkResults, folder: Path) -> None:
    """report.html, and each of its pictures once more as a file."""
    from .plots import benchmark_pictures

    methods = results.methods
    pictures = benchmark_pictures(methods)
    for name, picture in pictures.items():
        write_atomically(folder / "pictures" / f"{name}.svg", picture.svg.encode())
    parts = {"data": data_label(methods), "bases": by_base(methods), "tables": tables_of(methods), "pictures": pictures}
    write_page(folder / "report.html", "benchmark.html", title=results.recipe["title"], results=results, **parts)


def write_evaluation_page(
    report: EvaluationReport, data: Any, path: str | os.PathLike[str], *, title: str = "Evaluation", by: str = "group"
) -> None:
    """Write an evaluation as one HTML page, as `evaluate --report` does.

    It shows the surest mistakes as pictures, the confusions, coverage against error, and every accuracy.

    Args:
        report: What the evaluation found.
        data: The data that was evaluated, for the pictures. Pass the result of `load_images` to both calls, and the
            files are checked only once.
        path: An .html file. One that exists is replaced.
        title: The page's heading.
        by: What to call the groups of `report.per_group`, such as "camera".

    Raises:
        ValueError: `path` is no .html file, or `data` does not hold the report's images.

    Example:
        ```python
        report = trainer.evaluate("photos/held-out")
        write_evaluation_page(report, "photos/held-out", "report.html", title="Wildlife, in May")
        ```
    """
    from .plots import coverage_svg

    page = page_path(path)
    images = load_images(data, split=EVALUATION_SPLITS)
    indices = {row: index for index, row in enumerate(images.rows)}
    gallery = [(error, _thumbnail_of(error, images, indices.get(error.row))) for error in report.errors[:THUMBNAILS]]
    curve = report.coverage_curve
    nearest = [min(curve, key=lambda point: abs(point.coverage - share)) for share in (1, 0.95, 0.9, 0.8, 0.7, 0.5)]
    parts = {"summary": summary_of(report), "gallery": gallery, "plot": coverage_svg(curve, report.calibrated)}
    write_page(page, "evaluation.html", title=title, report=report, by=by, points=nearest, task_rows=TASK_ROWS, **parts)


def page_path(path: str | os.PathLike[str]) -> Path:
    """So that a slip of the hand replaces no list of labels."""
    page = Path(path).expanduser()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise ValueError(f"The report must be an .html file, and is {page}.")
    return page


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


def thumbnail(frames: Frames, size: tuple[int, int]) -> str:
    """As a data URI. Of a clip, the middle frame."""
    picture = frames[len(frames) // 2].copy()
    picture.thumbnail(size)
    content = io.BytesIO()
    picture.save(content, "jpeg", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def _thumbnail_of(error: WrongAnswer, images: LabelledImages, index: int | None) -> str:
    if index is None or file_of(images, index) != error.file:
        raise ValueError(f"Row {error.row} of the data is not {error.file}. Pass the data that was evaluated.")
    return thumbnail(images.frames(index), THUMBNAIL_SIZE)


def write_page(path: Path, template: str, **values: Any) -> None:
    text = _TEMPLATES.get_template(template).render(values)
    write_atomically(path, text.encode(errors="backslashreplace"))  # a file's name need not be UTF-8
