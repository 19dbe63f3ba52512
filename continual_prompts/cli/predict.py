"""`continual-prompts predict`."""

from argparse import Namespace
from itertools import islice
from pathlib import Path
from typing import Any

from ..data.batches import in_threads, progress_bar
from ..data.folders import find_images
from ..data.frames import Frames
from ..data.images import UnreadableImageError
from ..model import AutoContinualModel
from ..training.trainer import default_accelerator
from ..utils.devices import quickest_batch_size
from ..utils.settings import Count, checked
from .output import complain, show


def predict(options: Namespace) -> int:
    files = [file for name in options.images for file in _files(Path(name).expanduser())]
    device = default_accelerator().device
    batch_size = quickest_batch_size(device) if options.batch_size is None else options.batch_size
    checked("--batch-size", batch_size, Count)
    model = AutoContinualModel.from_pretrained(options.model).to(device)

    def read(file: str) -> tuple[str, Frames | None]:
        try:
            return file, model.preprocessing.frames(file)
        except UnreadableImageError as error:
            complain(error)
            return file, None

    outcomes = progress_bar(in_threads(read, files), "predicting", len(files))
    readable = ((file, frame) for file, frame in outcomes if frame is not None)
    results: list[dict[str, Any]] = []
    while batch := list(islice(readable, batch_size)):
        names, frames = zip(*batch, strict=True)
        predictions = model.predict(frames, options.top_k, options.threshold, batch_size)
        results += [{"file": name, "predictions": top} for name, top in zip(names, predictions, strict=True)]
    rows = [{"file": result["file"], **prediction} for result in results for prediction in result["predictions"]]
    show(options.format, results, rows)
    return 0 if len(results) == len(files) else 1


def _files(path: Path) -> list[str]:
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}.")
    if not (files := find_images(path) if path.is_dir() else [str(path)]):
        raise ValueError(f"{path} holds no images.")
    return files
