"""The page on which a person names what a survey found."""

import hashlib
import io
import logging
import os
import re
from pathlib import Path
from typing import Any

from ..data.batches import in_threads, progress_bar
from ..data.images.clips import is_clip
from ..data.images.inputs import EncodedImage, ImageSource, UnreadableImageError, plain_source
from ..data.images.pictures import FULL_SIZE, USUAL, load_frames
from ..data.sources.labels import SURVEY_COLUMN
from ..storage.files import write_atomically
from ..survey.findings import Survey
from .pages import page_path, thumbnail, write_page

logger = logging.getLogger(__name__)

MAX_SHOWN = 10_000  # scenes
THUMBNAIL_SIZE = (128, 128)
_UNLISTABLE = re.compile(r"[\x00-\x1f\ud800-\udfff\\]|\s$")


def write_survey_page(survey: Survey, path: str | os.PathLike[str], *, title: str = "Survey") -> None:
    """Write a survey as one HTML page that needs no server and no network, as `survey --report` does.

    On it a person names the groups, unticks what does not belong, and downloads a list that `learn` takes.
    A list can name only files. So images that are none, such as a Parquet file's, are saved in a folder beside it.

    Args:
        survey: From `ContinualModel.survey`.
        path: An .html file. One that exists is replaced.
        title: The page's heading.

    Raises:
        ValueError: If `path` is no .html file.

    Example:
        ```python
        write_survey_page(model.survey("photos/held-out"), "survey.html")
        ```
    """
    page = page_path(path)
    groups = _shown_groups(survey)
    positions = list(dict.fromkeys([*survey.to_label, *(one for group in groups for one in group["images"])]))
    folder = page.resolve().with_name(f"{page.stem}-images")
    entries = in_threads(lambda position: _entry(survey.images[position], folder), positions)
    shown = progress_bar(entries, "drawing", len(positions))
    images = {position: entry for position, entry in zip(positions, shown, strict=True) if entry}
    for first, *others in survey.copies:
        if first in images:
            images[first]["copies"] = len(others)
    groups = [group | {"images": own} for group in groups if (own := [one for one in group["images"] if one in images])]
    for group in groups:  # the browser keeps its name under this key, also for a later page that has the same group
        group["key"] = hashlib.sha256(repr([images[one]["file"] for one in group["images"]]).encode()).hexdigest()
    picks = [one for one in survey.to_label if one in images]
    content = {"groups": groups, "picks": picks, "images": images, "column": SURVEY_COLUMN}
    left_out = sum(map(len, _scenes_of(survey))) - sum(len(group["images"]) for group in groups)
    values = {"survey": survey, "summary": summary_of(survey), "left_out": left_out, "content": content}
    write_page(page, "survey.html", title=title, **values)


def summary_of(survey: Survey) -> list[str]:
    """The main figures, in sentences."""
    read = len(survey.images) - len(survey.unreadable)
    repeats = sum(len(scene) - 1 for scene in survey.copies)
    lines = [
        f"Of {read:,} images, {len(survey.known):,} are surely of known classes, and "
        f"{sum(map(len, survey.groups)):,} form {len(survey.groups):,} group(s) that look new."
    ]
    if repeats:
        lines.append(f"{repeats:,} image(s) repeat the scene of another.")
    if survey.drifted:
        lines.append(f"{len(survey.drifted):,} known class(es) look different from what was learned.")
    if survey.unreadable:
        lines.append(f"{len(survey.unreadable):,} more could not be read.")
    return lines


def _scenes_of(survey: Survey) -> list[list[int]]:
    """Of each group, and then of each class that has drifted: the first image of each scene."""
    repeats = {position for scene in survey.copies for position in scene[1:]}
    return [[one for one in group if one not in repeats] for group in (*survey.groups, *survey.drifted_images)]


def _shown_groups(survey: Survey) -> list[dict[str, Any]]:
    """If they are too many, the largest groups show only their most typical scenes."""
    scenes = _scenes_of(survey)
    most = MAX_SHOWN
    while sum(min(most, len(one)) for one in scenes) > MAX_SHOWN:
        most = most * 9 // 10
    titles = [f"Group {number + 1}" for number in range(len(survey.groups))]
    titles += [f"Known, but changed: {name}" for name in survey.drifted]
    nearest = [*survey.nearest_classes, *survey.drifted]
    return [
        {"title": title, "nearest": name, "images": own[:most]}
        for title, name, own in zip(titles, nearest, scenes, strict=True)
    ]


def _entry(image: ImageSource, folder: Path) -> dict[str, Any] | None:
    try:
        source = plain_source(image)
        picture = thumbnail(load_frames(source, decoding=USUAL), THUMBNAIL_SIZE)
        file = str(Path(source).absolute() if isinstance(source, str | os.PathLike) else _saved(source, folder))
    except UnreadableImageError as error:  # it has changed since
        logger.warning("%s Skipped.", error)
        return None
    if _UNLISTABLE.search(Path(file).as_posix()):
        logger.warning("A list cannot name the file %r, so the page leaves it out. Rename it.", file)
        return None
    return {"file": file, "picture": picture}


def _saved(source: Any, folder: Path) -> Path:
    """Named by its content, so that it never replaces an image that an earlier list names."""
    if isinstance(source, EncodedImage):
        content = source.content
        suffix = ".mp4" if is_clip(source) else ".jpg" if content.startswith(b"\xff\xd8") else ".png"
    else:
        encoded = io.BytesIO()
        load_frames(source, decoding=FULL_SIZE)[0].save(encoded, "png")
        content, suffix = encoded.getvalue(), ".png"
    file = folder / f"{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
    write_atomically(file, content)
    return file
