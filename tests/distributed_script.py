"""A user's own script, for every method. Each process writes what it ended with into the folder that it is given."""

import contextlib
import json
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
from accelerate import Accelerator

from continual_prompts import ContinualTrainer, TrainingConfig
from continual_prompts.training.loop import TrainingLoop

from . import tiny

VARIANTS = tiny.variants()


def learn_and_measure(variant, accelerator, **training):
    """Steps of 4 images. The sizes are odd, and the last task leaves one of two processes without any image."""
    method, settings = VARIANTS[variant]
    model = tiny.make_model(method, **settings)
    training |= {"augmentation": "flip"} if model.config.adapt_every_task else {}  # which processes must draw alike
    parts = 2 // accelerator.num_processes  # one process splits a step as two do, since a loss may compare images
    config = TrainingConfig(epochs=2, batch_size=2, gradient_accumulation_steps=parts, precision="fp32", **training)
    trainer = ContinualTrainer(model, config, accelerator)
    first, second = (11, 11) if model.config.adapt_every_task else (5, 3)  # images a class; adapting needs 32 a task
    tasks = [tiny.dataset(tiny.TASKS[0], first), tiny.dataset(["cat", "dog", "eel"], second, seed=2)]
    if model.state.classifier:
        tasks.append(tiny.dataset(["fox"], 1))
    learned = [trainer.train_task(task) for task in tasks]
    reports = [
        asdict(trainer.evaluate(tiny.dataset(names, count, 1))) for names, count in [(["ant"], 1), (tiny.TASKS[0], 11)]
    ]
    return model, {
        "files": sorted(model.bundle().contents),
        "counts": model.state.classifier and model.state.classifier.main.counts().tolist(),
        "reports": reports,
        "losses": [report.losses.get("total", 0) for report in learned],
        "adaptation": [report.adaptation for report in learned],
        "logits": tiny.probe(model).tolist(),
    }


def resume_after_interruption(accelerator, folder):
    take_step = TrainingLoop._step
    TrainingLoop._step = lambda loop, objective, step, parts: (
        take_step(loop, objective, step, parts) if step < 5 else 1 / 0
    )
    with contextlib.suppress(ZeroDivisionError):
        learn_and_measure("rainbow", accelerator, checkpoint_dir=folder, checkpoint_steps=2)
    TrainingLoop._step = take_step
    return learn_and_measure("rainbow", accelerator, checkpoint_dir=folder, checkpoint_steps=2)[1]


if __name__ == "__main__":
    accelerator, results = Accelerator(cpu=True), {}
    own = Path(sys.argv[1], f"rank-{accelerator.process_index}")  # as if each had a disk of its own
    own.mkdir()
    for variant in VARIANTS:
        model, results[variant] = learn_and_measure(variant, accelerator)
        model.save_pretrained(own / variant)
    results["resumed"] = resume_after_interruption(accelerator, own / "checkpoints")
    with pytest.raises(ValueError, match="processes differ"):
        trainer = ContinualTrainer(tiny.make_model("simplecil"), accelerator=accelerator)
        trainer.train_task(tiny.dataset(["ant"], seed=accelerator.process_index))
    (own / "results.json").write_text(json.dumps(results))
    accelerator.end_training()
