"""`continual-prompts predict`."""

import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from ..data.batches import progress_bar
from ..data.images.inputs import shortened
from ..data.images.pictures import Frames
from ..data.passes import square_batches
from ..data.sources.folders import sources_in
from ..model import ContinualModel
from ..predicting.outputs import Prediction, Reason
from ..utils.devices import quickest_batch_size
from ..utils.settings import Count, checked
from .models import name_device, opened_model
from .output import Row, RowStream, complain, show

Result = dict[str, Any]  # a file and its predictions


def predict(options: Namespace) -> int:
    files = [str(file) for file in sources_in(map(_existing, options.images))]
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
            print("\n".join(map(json.dumps, results)), flush=True)
        else:
            table.show(
                [_row(result["file"], one, options.format) for result in results for one in result["predictions"]]
            )
    if options.format == "json":
        show("json", document, [])
    return 0 if answered == len(files) else 1


def _columns(model: ContinualModel, files: Sequence[str], threshold: float | None) -> dict[str, Sequence[Any]]:
    columns: dict[str, Sequence[Any]] = {"file": files, "label": model.class_names, "score": [1.0]}
    has_threshold = model.threshold is not None if threshold is None else threshold > 0
    withheld = {"candidate": model.class_names, "reason": get_args(Reason)} if has_threshold else {}
    return columns | withheld | {"distance": []}


def _row(file: str, prediction: Prediction, form: str) -> Row:
    """A table shows other numbers as percentages."""
    return {"file": file, **prediction} | ({"distance": f"{prediction['distance']:.2f}"} if form == "table" else {})


def _batches_of_results(model: ContinualModel, files: Sequence[str], options: Namespace) -> Iterator[list[Result]]:
    batch_size = options.batch_size or quickest_batch_size(model.device)
    batches = square_batches(model.preprocessing, files, batch_size, on_unreadable=complain)
    if options.format == "json" or not sys.stdout.isatty():  # a bar would cut into the lines
        batches = progress_bar(batches, "predicting", math.ceil(len(files) / batch_size))
    for batch in filter(None, batches):
        frames: list[Any] = [Frames.from_array(squares) for squares in batch.values()]
        predictions = model.predict(
            frames, options.top_k, options.threshold, batch_size, classes=options.classes, precision=options.precision
        )
        yield [{"file": files[index], "predictions": top} for index, top in zip(batch, predictions, strict=True)]


def _existing(name: str) -> Path:
    path = Path(name).expanduser()
    if not os.path.exists(path):  # noqa: PTH110, since Path's raises on a very long name, and quotes it
        raise FileNotFoundError(f"There is no file or folder {shortened(str(path))}.")
    return path
