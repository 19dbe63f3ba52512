"""`continual-prompts predict`."""

import json
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from ..data.batches import progress_bar
from ..data.images.inputs import shortened
from ..data.images.pictures import Frames
from ..data.images.preprocessing import Preprocessing
from ..data.sources.folders import sources_in
from ..data.squares import square_batches
from ..serving.exported import BATCH_SIZE, ExportedModel
from ..utils.settings import Count, checked
from .output import Row, RowStream, complain, show

Result = dict[str, Any]  # a file and its predictions


class _Answerer(NamedTuple):
    """A saved or an exported model, with the command's options."""

    predict: Callable[[list[Any]], Sequence[Sequence[Row]]]
    preprocessing: Preprocessing
    batch_size: int
    columns: dict[str, Sequence[Any]]  # each with the cells that may come
    device: str
    takes_clips: bool = True


def predict(options: Namespace) -> int:
    files = [str(file) for file in sources_in(map(_existing, options.images))]
    checked("--batch-size", options.batch_size, Count | None)
    is_exported = options.model.lower().endswith(".onnx") and not Path(options.model).expanduser().is_dir()
    answerer = _exported(options, len(files)) if is_exported else _saved(options)
    table = RowStream(options.format, {"file": files, **answerer.columns})
    document: list[Result] = []
    answered = 0
    for results in _batches_of_results(answerer, files, options.format):
        if not answered:  # the input has proved usable, so a mistake still gets one line
            print(f"device: {answerer.device}", file=sys.stderr)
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


def _saved(options: Namespace) -> _Answerer:
    # These import torch, for which an exported model must not wait.
    from ..predicting.outputs import Reason
    from ..utils.devices import described, quickest_batch_size
    from .models import opened_model

    model = opened_model(options)
    batch_size = options.batch_size or quickest_batch_size(model.device)
    settings = {name: getattr(options, name) for name in ("top_k", "threshold", "classes", "precision")}
    has_threshold = model.threshold is not None if options.threshold is None else options.threshold > 0
    withheld = {"candidate": model.class_names, "reason": get_args(Reason)} if has_threshold else {}
    columns: dict[str, Any] = {"label": model.class_names, "score": [1.0], **withheld, "distance": []}
    answer = partial(model.predict, batch_size=batch_size, **settings)
    return _Answerer(answer, model.preprocessing, batch_size, columns, described(model.device))


def _exported(options: Namespace, images: int) -> _Answerer:
    usual = {"threshold": None, "classes": None, "base": None, "precision": "fp32", "device": "cpu"}
    if given := [name for name, value in usual.items() if getattr(options, name) not in (None, value)]:
        raise ValueError(f"An ONNX file runs on the CPU as it was exported, so --{given[0]} needs the model's folder.")
    model = ExportedModel(options.model, quick_start=images <= BATCH_SIZE)
    batch_size = options.batch_size or BATCH_SIZE
    withheld = {} if model.threshold is None else {"candidate": model.class_names}
    columns: dict[str, Sequence[Any]] = {"label": model.class_names, "score": [1.0], **withheld}
    answer = partial(model.predict, top_k=options.top_k, batch_size=batch_size)
    return _Answerer(answer, model.preprocessing, batch_size, columns, "cpu", takes_clips=False)


def _row(file: str, prediction: Row, form: str) -> Row:
    row = {"file": file, **prediction}
    if form == "table" and "distance" in row:  # a table shows other numbers as percentages
        row["distance"] = f"{row['distance']:.2f}"
    return row


def _batches_of_results(answerer: _Answerer, files: Sequence[str], form: str) -> Iterator[list[Result]]:
    batches = square_batches(
        answerer.preprocessing, files, answerer.batch_size, complain, takes_clips=answerer.takes_clips
    )
    if form == "json" or not sys.stdout.isatty():  # a bar would cut into the lines
        batches = progress_bar(batches, "predicting", math.ceil(len(files) / answerer.batch_size))
    for batch in filter(None, batches):
        predictions = answerer.predict([Frames.from_array(squares) for squares in batch.values()])
        yield [{"file": files[index], "predictions": top} for index, top in zip(batch, predictions, strict=True)]


def _existing(name: str) -> Path:
    path = Path(name).expanduser()
    if not os.path.exists(path):  # noqa: PTH110, since Path's raises on a very long name, and quotes it
        raise FileNotFoundError(f"There is no file or folder {shortened(str(path))}.")
    return path
