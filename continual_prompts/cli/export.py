"""`continual-prompts export`."""

import logging
from argparse import Namespace
from pathlib import Path

from ..backbones.identity import load_base
from ..model import AutoContinualModel, ContinualModel
from ..serving.onnx_export import export_onnx
from ..storage.folder import write_folder
from ..storage.hub import open_model
from ..storage.state_files import for_inference
from .output import show


def export(options: Namespace) -> None:
    path = Path(options.file).expanduser()
    is_onnx = path.suffix.lower() == ".onnx"
    if options.inference_only and (is_onnx or options.preprocess or options.int8):
        raise ValueError("--inference-only writes a folder, not an ONNX file. An ONNX file only predicts in any case.")
    if options.inference_only:
        _export_folder(options, path)
    elif is_onnx:
        _export_onnx(options, path)
    else:
        raise ValueError(f"The file's name must end in .onnx, and is {path}. For a folder, add --inference-only.")


def _loaded(options: Namespace) -> ContinualModel:
    if options.base:
        return ContinualModel.from_pretrained(load_base(options.base), options.model)
    return AutoContinualModel.from_pretrained(options.model)


def _export_folder(options: Namespace, folder: Path) -> None:
    saved = open_model(options.model)
    bundle = _loaded(options).bundle(inference_only=True) if options.base else for_inference(saved)  # needs no base
    write_folder(folder, bundle, saved.card())
    result = {"folder": str(folder), "bytes": sum(file.size for file in bundle.manifest.files)}
    summary = f"Wrote {folder}. It predicts as the model does, and cannot learn more."
    show(options.format, result, [result] if options.format == "csv" else [], summary)


def _export_onnx(options: Namespace, path: Path) -> None:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    difference = export_onnx(_loaded(options), path, preprocess=options.preprocess is not False, int8=options.int8)
    result = {"file": str(path), "bytes": path.stat().st_size, "largest_difference": difference}
    summary = f"Wrote {path}. In onnxruntime its logits are within {difference:.1g} of ours."
    show(options.format, result, [result] if options.format == "csv" else [], summary)
