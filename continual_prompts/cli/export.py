"""The commands that make something of a model and leave it as it is: `export`, `push` and `explain`."""

import io
import logging
from argparse import Namespace
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from ..serving import explanation
from ..serving.onnx_export import export_onnx
from ..storage import hub
from ..storage.files import write_atomically
from ..storage.folder import write_folder
from ..storage.state_files import for_inference
from .models import opened_model
from .output import show, show_result


def export(options: Namespace) -> None:
    path = Path(options.file).expanduser()
    is_onnx = path.suffix.lower() == ".onnx"
    if options.inference_only and (is_onnx or options.preprocess or options.int8):
        raise ValueError("--inference-only writes a folder, not an ONNX file. An ONNX file only predicts in any case.")
    if options.inference_only:
        saved = hub.open_model(options.model)
        bundle = opened_model(options).bundle(inference_only=True) if options.base else for_inference(saved)
        write_folder(path, bundle, saved.card())
        result = {"folder": str(path), "bytes": sum(file.size for file in bundle.manifest.files)}
        show_result(options.format, result, f"Wrote {path}. It predicts as the model does, and cannot learn more.")
    elif is_onnx:
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        gap = export_onnx(opened_model(options), path, preprocess=options.preprocess is not False, int8=options.int8)
        result = {"file": str(path), "bytes": path.stat().st_size, "largest_difference": gap}
        show_result(options.format, result, f"Wrote {path}. In onnxruntime its logits are within {gap:.1g} of ours.")
    else:
        raise ValueError(f"The file's name must end in .onnx, and is {path}. For a folder, add --inference-only.")


def push(options: Namespace) -> None:
    saved = hub.open_model(options.model)
    bundle = for_inference(saved) if options.inference_only else saved.bundle()  # neither loads the base model
    url = hub.push(bundle, options.repo, private=options.private, token=None, message=None, folder_card=saved.card())
    show(options.format, {"commit": url}, [{"commit": url}])


def explain(options: Namespace) -> None:
    source = Path(options.image).expanduser()
    output = Path(options.output or f"{source.stem}-explained.png").expanduser()
    if output.suffix.lower() != ".png" or (output.exists() and output.samefile(source)):
        raise ValueError(f"--output must be a .png file other than the image, and is {output}.")
    picture = explanation.explain(opened_model(options), source, options.label)
    label = picture.info["label"]
    metadata = PngInfo()
    metadata.add_itxt("Title", label)  # exact, even where no font has its letters
    metadata.add_itxt("Description", picture.info["caption"])
    content = io.BytesIO()
    picture.save(content, "png", pnginfo=metadata)
    write_atomically(output, content.getvalue())
    result = {"file": str(source), "label": label, "score": picture.info["score"], "picture": str(output)}
    result |= {name: picture.info.get(name) for name in ("runner_up", "runner_up_score")}
    show(options.format, result, [result])
