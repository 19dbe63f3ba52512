"""A comparison of two models, in sentences and as a page."""

import os
from collections.abc import Sequence

from ..evaluation.comparison import Comparison
from .pages import THUMBNAIL_SIZE, THUMBNAILS, page_path, thumbnail, write_page

SIGNIFICANCE = 0.05


def write_comparison_page(
    comparison: Comparison, path: str | os.PathLike[str], *, names: Sequence[str] = ("A", "B")
) -> None:
    """Write a comparison as one HTML page, as `compare --report` does.

    It shows the images that were broken and fixed, or else the disagreements, and each class's change.

    Args:
        comparison: From `compare`. Its image files must still be where they were.
        path: An .html file. One that exists is replaced.
        names: What to call the two models.

    Raises:
        ValueError: If `path` is no .html file.

    Example:
        ```python
        comparison = compare(AutoContinualModel.from_pretrained("wildlife"), model, "photos/held-out")
        write_comparison_page(comparison, "changes.html", names=("April", "May"))
        ```
    """
    page = page_path(path)
    images = comparison.data
    indices = {row: index for index, row in enumerate(images.rows)}
    galleries = {
        outcome: [(one, thumbnail(images.frames(indices[one.position]), THUMBNAIL_SIZE)) for one in own[:THUMBNAILS]]
        for outcome, own in comparison.by_outcome.items()
    }
    first, second = names
    parts = {"summary": summary_of(comparison, names), "galleries": galleries, "names": names}
    write_page(page, "comparison.html", title=f"From {first} to {second}", comparison=comparison, **parts)


def summary_of(comparison: Comparison, names: Sequence[str]) -> list[str]:
    """The main figures, in sentences."""
    lines = [f"The models disagree on {len(comparison.disagreements)} of {comparison.images} images."]
    if comparison.accuracy is None:
        return [*lines, "The images have no labels, so they do not show which is better."]
    lines.append(change_of("The accuracy", comparison))
    if comparison.shared:
        lines.append(change_of("On the classes that both know, it", comparison.shared))
    if repeats := comparison.images - sum(comparison.images_per_class.values()):
        lines.append(f"{repeats} image(s) repeat a scene, and do not count again in the accuracy or the test.")
    learned = zip(names, comparison.learned_images, strict=True)
    return lines + [
        f"{name} has learned {count} of these scenes, which flatters it." for name, count in learned if count
    ]


def change_of(subject: str, comparison: Comparison) -> str:
    assert comparison.accuracy is not None and comparison.p_value is not None
    before, after = comparison.accuracy
    verdict = "is beyond chance" if comparison.p_value < SIGNIFICANCE else "may be chance"
    chance = "p < 0.001" if comparison.p_value < 0.001 else f"p = {comparison.p_value:.3f}"
    return (
        f"{subject} went from {before:.1%} to {after:.1%}: {len(comparison.fixed)} fixed and "
        f"{len(comparison.broken)} broken. That {verdict} ({chance})."
    )
