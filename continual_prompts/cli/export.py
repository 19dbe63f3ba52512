"""`continual-prompts export`."""

import logging
from argparse import Namespace
from pathlib import Path

from ..model import AutoContinualModel
from ..serving.onnx_export import export_onnx
from .output import show


def export(options: Namespace) -> None:
    path = Path(options.file).expanduser()
    if path.suffix.lower() != ".onnx":
        raise ValueError(f"The file's name must end in .onnx, and is {path}.")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    difference = export_onnx(AutoContinualModel.from_pretrained(options.model), path)
    result = {"file": str(path), "bytes": path.stat().st_size, "largest_difference": difference}
    summary = f"Wrote {path}. In onnxruntime its logits are within {difference:.1g} of ours."
    show(options.format, result, [result] if options.format == "csv" else [], summary)
