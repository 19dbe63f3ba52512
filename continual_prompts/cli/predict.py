"""`continual-prompts predict`."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from ..data.batches import in_threads, progress_bar
from ..data.images.depth import warn_of_faint
from ..data.images.frames import Frames
from ..data.images.inputs import UnreadableImageError, shortened
from ..data.images.preprocessing import Preprocessing
from ..data.sources.folders import find_images
from ..model import ContinualModel
from ..utils.devices import quickest_batch_size
from ..utils.settings import Count, checked
from .models import name_device, opened_model
from .output import RowStream, complain, show, show_json_lines

Result = dict[str, Any]  # a file and its predictions


def predict(options: Namespace) -> int:
    files = [file for name in options.images for file in _files(Path(name).expanduser())]
    checked("--batch-size", options.batch_size, Count | None)
    model = opened_model(options)
    table = RowStream(options.format, _columns(model, files, options.threshold))
    document: list[Result] = []
    answered = 0
    for results in _batches_of_results(model, files, options):
        if not answered:
            name_device(model)
        answered += len(results)
        if options.format == "json":
            document += results
        elif options.format == "jsonl":
            show_json_lines(results)
        else:
            table.show([{"file": result["file"], **one} for result in results for one in result["predictions"]])
    if options.format == "json":
        show("json", document, [])
    return 0 if answered == len(files) else 1


def _columns(model: ContinualModel, files: Sequence[str], threshold: float | None) -> dict[str, Sequence[Any]]:
    columns: dict[str, Sequence[Any]] = {"file": files, "label": model.class_names, "score": [1.0]}
    has_threshold = model.threshold is not None if threshold is None else threshold > 0
    return columns | {"candidate": model.class_names} if has_threshold else columns


def _batches_of_results(model: ContinualModel, files: Sequence[str], options: Namespace) -> Iterator[list[Result]]:
    batch_size = options.batch_size or quickest_batch_size(model.device)
    shows_lines = sys.stdout.isatty() and options.format != "json"  # which a bar would cut into
    readable = _readable(model.preprocessing, files, 2 * batch_size, has_bar=not shows_lines)
    while batch := list(islice(readable, batch_size)):
        names, frames = zip(*batch, strict=True)
        predictions = model.predict(
            frames, options.top_k, options.threshold, batch_size, classes=options.classes, precision=options.precision
        )
        yield [{"file": name, "predictions": top} for name, top in zip(names, predictions, strict=True)]


def _readable(
    preprocessing: Preprocessing, files: Sequence[str], ahead: int, *, has_bar: bool
) -> Iterator[tuple[str, Frames]]:
    """The files that decode, with their frames. The others get a complaint."""

    def read(file: str) -> Frames | str:
        try:
            return preprocessing.frames(file)
        except UnreadableImageError as error:
            return str(error)

    outcomes: Iterable[Frames | str] = in_threads(read, files, ahead)
    if has_bar:
        outcomes = progress_bar(outcomes, "predicting", len(files))
    faint = []
    for file, outcome in zip(files, outcomes, strict=True):
        if isinstance(outcome, str):
            complain(outcome)
            continue
        if found := outcome.take_faint():
            faint.append(found)
        yield file, outcome
    warn_of_faint(faint)


def _files(path: Path) -> list[str]:
    if not os.path.exists(path):  # noqa: PTH110, since Path's raises on a very long name, and quotes it
        raise FileNotFoundError(f"There is no file or folder {shortened(str(path))}.")
    if not (files := find_images(path) if path.is_dir() else [str(path)]):
        raise ValueError(f"{path} holds no images.")
    return files
