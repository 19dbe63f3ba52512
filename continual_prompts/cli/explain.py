"""`continual-prompts explain`."""

import io
from argparse import Namespace
from pathlib import Path

from ..data.names import clean_name
from ..model import AutoContinualModel
from ..serving.grad_cam import draw, grad_cams
from ..storage.files import write_atomically
from ..utils.settings import refuse_unknown
from .output import show


def explain(options: Namespace) -> None:
    source = Path(options.image).expanduser()
    output = Path(options.output or f"{source.stem}-explained.png").expanduser()
    if output.suffix.lower() != ".png" or (output.exists() and output.samefile(source)):
        raise ValueError(f"--output must be a .png file other than the image, and is {output}.")
    model = AutoContinualModel.from_pretrained(options.model)
    frames = model.preprocessing.frames(source)
    image = frames[len(frames) // 2]  # of a clip, the middle frame
    scores = {one["label"]: one["score"] for one in model.predict([source], top_k=len(model.class_names) or 1)[0]}
    label = str(next(iter(scores))) if options.label is None else clean_name(options.label)
    refuse_unknown("class", [label], model.class_names)
    picture = io.BytesIO()
    draw(image, grad_cams(model, model.preprocess([image]), model.class_names.index(label))).save(picture, "png")
    write_atomically(output, picture.getvalue())
    result = {"file": str(source), "label": label, "score": scores[label], "picture": str(output)}
    show(options.format, result, [result])
