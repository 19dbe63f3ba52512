"""What a task costs beside encoding and training, at its 10th and 100th, on one thread and with random weights.

python examples/benchmarks/fixed_costs.py "CLIP L/14"

Made-up features stand in for the passes, and no step is taken. Their time is worked out from that of a plain forward.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from measuring import seconds_of
from random_models import CLASSES_PER_TASK, SIZES, class_names, random_base, wrap, write_task

from continual_prompts import ContinualLoraConfig, ContinualTrainer
from continual_prompts.backbones.families import stock_forward
from continual_prompts.backbones.vision import ImageEncoder
from continual_prompts.state.task import Task
from continual_prompts.training.loop import TrainingLoop

IMAGES = 200  # of a task


def made_up_features(encoder, pixel_values, *arguments, **options):
    return torch.randn(len(pixel_values), sum(encoder.feature_parts(pixel_values.shape[-1])))


def repeat_last_task(model, count):
    """With new classes each time, until the model has `count` tasks."""
    state = model.state
    finished = list(state.finished)
    for index in range(len(finished), count):
        task = Task.following([one.task for one in finished], f"repeated-{index}", class_names(index), IMAGES)
        finished.append(replace(finished[-1], task=task))

    def grown(classifier):
        last = classifier.terms[-1]
        moments = last.moments.get()
        further = [
            last.holding(moments._replace(means=moments.means.roll(one.task.index, 1)))._replace(
                class_ids=one.task.class_ids
            )
            for one in finished[len(state.finished) :]
        ]
        return classifier.of_terms([*classifier.terms, *further])

    passes = [grown(one) for one in state.classifier.all_passes]
    classifier = state.classifier.with_passes(passes, torch.arange(len(state.class_names)))
    model.commit(replace(state, finished=tuple(finished), classifier=classifier))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", choices=SIZES)
    name = parser.parse_args().base
    torch.set_num_threads(1)
    base = random_base(name, torch.device("cpu"))
    model = wrap(base, name, ContinualLoraConfig())
    size = model.config.image_size
    with torch.no_grad():
        forward = min(seconds_of(stock_forward, base, torch.randn(4, 3, size, size)) / 4 for _ in range(2))
    trainer = ContinualTrainer(model)
    passes = 2 * IMAGES * (1 + (model.config.glance_size / size) ** 2)
    with (
        tempfile.TemporaryDirectory() as root,
        patch.object(ImageEncoder, "forward", made_up_features),
        patch.object(TrainingLoop, "run", lambda loop: {}),
        patch("continual_prompts.learning.every_task.helps", return_value=True),
    ):
        for number in (1, 2, 10, 100):
            if number > 2:
                repeat_last_task(model, number - 1)
            folder = write_task(Path(root, str(number)), number - 1, IMAGES)
            started = time.process_time()
            report = trainer.train_task(folder)
            fixed = time.process_time() - started
            whole = fixed + forward * (passes + report.steps * model.method.recipe.batch_size * model.method.step_cost)
            classes = number * CLASSES_PER_TASK
            print(f"task {number}, {classes} classes: {fixed:.1f} s of {whole:.0f} s ({fixed / whole:.1%})", flush=True)


if __name__ == "__main__":
    main()
