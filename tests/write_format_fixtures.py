"""Write the saved models in tests/format_3, and their base: python -m tests.write_format_fixtures

Once a format is released its fixtures are never written again, because they stand for what users have saved.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModel, Dinov2Config, Dinov2Model

from continual_prompts import combine

from . import tiny
from .tiny import TASKS, dataset, trainer_for

ROOT = Path(__file__).parent / "format_3"
SMALL = {"prompt_length": 2, "projection_dim": 2, "alignment_dim": 2, "lora_rank": 1}


def load_base(root=ROOT):
    base = AutoModel.from_pretrained(root / "base")
    base.name_or_path = ""  # or the fixtures would name this machine's folder
    return base


def predictions_beside_saved(model, saved):
    """Each probe image's prediction, with the one in a fixture's `saved` answers."""
    assert model.task_names == saved["tasks"]
    pairs = zip(model.predict(tiny.probe_images()), saved["predictions"], strict=True)
    return [(best, old) for (best,), (old,) in pairs]


def write_base():
    """Deep enough for each of the patch features to have a layer of its own, and with positions to resize."""
    torch.manual_seed(0)
    sizes = tiny.VISION | {"num_hidden_layers": 6, "image_size": 2 * tiny.SIZE}
    Dinov2Model(Dinov2Config(**sizes, mlp_ratio=1, initializer_range=0.2)).half().save_pretrained(ROOT / "base")


def taught(method, tasks=TASKS, **settings):
    model = tiny.make_model(method, load_base(), image_size=8, **settings)  # small, as are its files then
    with patch("continual_prompts.learning.every_task.helps", return_value=True):
        for names in tasks:
            trainer_for(model, lora_learning_rate=0.01).train_task(dataset(names, 16))
    return model


def models():
    """Between them they use every part that is new since format 2."""
    yield "rainbow", taught("rainbow", **SMALL)
    mended = taught("lora", lora_rank=1, glance_size=4)
    mended.add_examples(dataset(["hen", "ant"], 2, seed=1))
    mended.forget(tiny.pictures("bee", 16)[:1])
    trainer_for(mended).calibrate(dataset(TASKS[0], 12, seed=2), max_error=0.2)
    yield "mended", mended
    yield "inference-only", mended
    images = list(dataset([*TASKS[0], *TASKS[1]], 10, seed=2)["image"])
    combined = combine([taught("lora", [names], lora_rank=1) for names in TASKS[:2]], images)
    yield "combined", combined
    yield "moved", combined.move_to(load_base(), images, image_size=4, processor=tiny.make_processor())


if __name__ == "__main__":
    shutil.rmtree(ROOT, ignore_errors=True)
    write_base()
    answers = {}
    for name, model in models():
        model.save_pretrained(ROOT / name, inference_only=name == "inference-only")
        (ROOT / name / ".lock").unlink(missing_ok=True)
        answers[name] = {"tasks": model.task_names, "predictions": model.predict(tiny.probe_images())}
    (ROOT / "answers.json").write_text(json.dumps(answers) + "\n")
