"""`continual-prompts explain`."""

import io
from argparse import Namespace
from pathlib import Path

from PIL.PngImagePlugin import PngInfo

from ..data.names import clean_name
from ..serving.grad_cam import draw, grad_cams
from ..storage.files import write_atomically
from ..utils.settings import refuse_unknown
from .models import opened_model
from .output import show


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
