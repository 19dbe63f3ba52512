"""Write the saved models in tests/format_2, on format 1's base: python -m tests.write_format_fixtures

Once a format is released its fixtures are never written again, because they stand for what users have saved.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

from transformers import AutoModel

from . import tiny
from .tiny import TASKS, dataset, trainer_for

ROOT = Path(__file__).parent / "format_2"
SMALL = {"prompt_length": 2, "projection_dim": 2, "alignment_dim": 2, "lora_rank": 1}


def load_base():
    base = AutoModel.from_pretrained(ROOT.with_name("format_1") / "base")
    base.name_or_path = ""  # or the fixtures would name this machine's folder
    return base


def taught(method, **settings):
    model = tiny.first_task_model(method, load_base(), **settings)
    with patch("continual_prompts.learning.every_task.helps", return_value=True):
        for names in TASKS:
            trainer_for(model, lora_learning_rate=0.01).train_task(dataset(names, 16))
    return model


def models():
    """Between them they use every part of the format."""
    mended = taught("rainbow", adapt_every_task=True, **SMALL)
    yield "adapting", mended
    mended.add_examples(dataset(["hen", "ant"], 2, seed=1))
    mended.add_examples([(tiny.pictures("gnu", 16)[0], "fox")])
    mended.forget(tiny.pictures("bee", 16)[:1])
    mended.remove_task("task-2")
    trainer_for(mended).calibrate(dataset(TASKS[0], 12, seed=2), max_error=0.2)
    yield "mended", mended
    yield "inference-only", mended
    two_passes = taught("rainbow", **SMALL)
    two_passes.add_examples(dataset(["hen"], 2))
    yield "two-passes", two_passes
    named = taught("protps")
    named.add_classes(["owl"])
    yield "named", named
    yield "ridge", taught("simplecil", classifier="statistics", projection_size=16, pixel_range=(0, 4095))
    yield "paper", taught("l2p", prompt_length=2)


if __name__ == "__main__":
    shutil.rmtree(ROOT, ignore_errors=True)
    answers = {}
    for name, model in models():
        model.save_pretrained(ROOT / name, inference_only=name == "inference-only")
        (ROOT / name / ".lock").unlink(missing_ok=True)
        answers[name] = {"tasks": model.task_names, "predictions": model.predict(tiny.probe_images())}
    (ROOT / "answers.json").write_text(json.dumps(answers) + "\n")
