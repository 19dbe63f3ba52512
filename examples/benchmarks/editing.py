"""Swap 5% of the labels, find them, forget them, and compare with a model that never had those images.

python examples/benchmarks/editing.py path/to/office31-small --classes-per-task 8 [--frozen]
"""

import argparse
import random
import statistics
from dataclasses import replace
from pathlib import Path

from transformers import AutoModel

from continual_prompts import ContinualTrainer, RainbowPromptConfig, SimpleCILConfig, get_continual_model, load_images

SWAPPED_SHARE = 0.05


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train.parquet and test.parquet")
    parser.add_argument("--base", default="facebook/dinov2-small")
    parser.add_argument("--classes-per-task", type=int, default=10)
    parser.add_argument("--frozen", action="store_true", help="the Gaussian classifier on stock features")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def with_swapped_labels(images, rng):
    swapped = set(rng.sample(range(len(images)), round(SWAPPED_SHARE * len(images))))
    labels = list(images.labels)
    for row in sorted(swapped):
        labels[row] = rng.choice([name for name in images.class_names if name != labels[row]])
    return replace(images, labels=labels), swapped


def learn(base, config, images, tasks):
    """A model, and the rows of the labels that it suspects."""
    trainer = ContinualTrainer(get_continual_model(base, config))
    reports = [trainer.train_task(images.where(label in task for label in images.labels)) for task in tasks]
    return trainer.model, [suspect.row for report in reports for suspect in report.suspect_labels]


def answers(model, images):
    return [best["label"] for (best,) in model.predict([images.image(index) for index in range(len(images))])]


def share_equal(some, others):
    return f"{statistics.fmean(one == other for one, other in zip(some, others, strict=True)):.1%}"


def main():
    options = parse_arguments()
    rng = random.Random(options.seed)
    base = AutoModel.from_pretrained(options.base)
    frozen = SimpleCILConfig(image_size=112, classifier="gaussian")
    config = frozen if options.frozen else RainbowPromptConfig(image_size=112)
    train, test = (load_images(Path(options.data, f"{split}.parquet")) for split in ("train", "test"))
    order = rng.sample(train.class_names, len(train.class_names))
    tasks = [
        order[start : start + options.classes_per_task] for start in range(0, len(order), options.classes_per_task)
    ]
    noisy, swapped = with_swapped_labels(train, rng)
    right_ones = noisy.where(row not in swapped for row in noisy.rows)

    if options.frozen:  # labels are judged before training, so a first task's suspects are the same for every model
        _, suspects = learn(base, config, noisy, [order])
        found = len(swapped.intersection(suspects[: 2 * len(swapped)]))
        print(f"As one task: {found} of {len(swapped)} swapped labels are among {len(suspects)} suspects", flush=True)
    edited, suspects = learn(base, config, noisy, tasks)
    found = len(swapped.intersection(suspects))
    print(f"In {len(tasks)} tasks: {found} of {len(swapped)} swapped labels are among {len(suspects)} suspects")
    print(f"With them: accuracy {share_equal(answers(edited, test), test.labels)}", flush=True)

    edited.forget(noisy.where(row in swapped for row in noisy.rows))
    clean, _ = learn(base, config, right_ones, tasks)
    compare("After forget", edited, clean, test)

    clean.remove_task("task-2")
    without_task, _ = learn(base, config, right_ones, [tasks[0], *tasks[2:]])
    compare("After remove_task", clean, without_task, test.where(label not in tasks[1] for label in test.labels))


def compare(title, edited, reference, test):
    ours = answers(edited, test)
    theirs = answers(reference, test)
    print(
        f"{title}: accuracy {share_equal(ours, test.labels)}, against {share_equal(theirs, test.labels)} for a model "
        f"that never had those images. They agree on {share_equal(ours, theirs)}.",
        flush=True,
    )


if __name__ == "__main__":
    main()
