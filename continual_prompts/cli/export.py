"""The commands that make something of a model and leave it as it is: `export`, `push` and `explain`."""

import io
import logging
from argparse import Namespace
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from ..backbones.loading import load_base
from ..data.names import clean_name
from ..model import AutoContinualModel, ContinualModel
from ..serving.explanation import draw, grad_cams
from ..serving.onnx_export import export_onnx
from ..storage import hub
from ..storage.files import write_atomically
from ..storage.folder import write_folder
from ..storage.hub import open_model
from ..storage.state_files import for_inference
from ..utils.settings import refuse_unknown
from .models import opened_model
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


def push(options: Namespace) -> None:
    saved = hub.open_model(options.model)
    bundle = for_inference(saved) if options.inference_only else saved.bundle()  # neither loads the base model
    url = hub.push(bundle, options.repo, private=options.private, token=None, message=None, folder_card=saved.card())
    result = {"commit": url}
    show(options.format, result, [result])


def explain(options: Namespace) -> None:
    source = Path(options.image).expanduser()
    output = Path(options.output or f"{source.stem}-explained.png").expanduser()
    if output.suffix.lower() != ".png" or (output.exists() and output.samefile(source)):
        raise ValueError(f"--output must be a .png file other than the image, and is {output}.")
    model = opened_model(options)
    frames = model.preprocessing.frames(source)
    image = frames[len(frames) // 2]  # of a clip, the middle frame
    (ranking,) = model.predict([source], top_k=len(model.class_names) or 1, threshold=0)  # 0 withholds no label
    scores = {one["label"]: one["score"] for one in ranking}
    label = str(ranking[0]["label"]) if options.label is None else clean_name(options.label)
    refuse_unknown("class", [label], model.class_names)

    maps = grad_cams(model, model.preprocess([image]), model.class_names.index(label))
    rank = list(scores).index(label) + 1
    note = f"score {scores[label]:.1%}, rank {rank} of {len(scores)}"
    metadata = PngInfo()
    metadata.add_itxt("Title", label)  # exact, even where no font has its letters
    metadata.add_itxt("Description", note)
    picture = io.BytesIO()
    draw(image, maps, label, note).save(picture, "png", pnginfo=metadata)
    write_atomically(output, picture.getvalue())
    result = {"file": str(source), "label": label, "score": scores[label], "picture": str(output)}
    show(options.format, result, [result])
