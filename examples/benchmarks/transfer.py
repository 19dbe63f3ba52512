"""How much of two sites' models survives combining them, and of one model moving it to another base.

    python examples/benchmarks/transfer.py combine models cars-small
    python examples/benchmarks/transfer.py combine models cars-small sketches-small
    python examples/benchmarks/transfer.py move models cars-small

Each model that is taught is kept in the folder `models`, and a later run takes it from there.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from accuracy import by_place, labels_of, read_splits, shuffled, where
from presets import halved
from transformers import AutoModel

import continual_prompts
from continual_prompts import AutoContinualModel, ContinualLoraConfig, ContinualTrainer, get_continual_model
from continual_prompts.methods.presets import PRESETS
from continual_prompts.utils.metrics import calibration_error

UNLABELLED_IMAGES = 500
IMAGE_SIZE = 112
SMALL, LARGE = "facebook/dinov2-small", PRESETS["balanced"]["base"]


def taught(folder, start, data):
    """The model that `start` makes, after one more task."""
    if not folder.exists():
        model = start()
        ContinualTrainer(model).train_task(data)
        model.save_pretrained(folder)
    return AutoContinualModel.from_pretrained(folder)


def measured(model, tests):
    scores, is_right = [], []
    for test in tests:
        names = test.features["label"].names
        for batch in test.iter(64):
            for (best,), label in zip(model.predict(batch["image"]), batch["label"], strict=True):
                scores.append(best["score"])
                is_right.append(best["label"] == names[label])
    error = calibration_error(torch.tensor(scores), torch.tensor(is_right))
    return {"accuracy": round(float(np.mean(is_right)), 4), "calibration_error": round(error, 4)}


def sites_of(folders):
    """Each site's name, and its training and test images. One data set is parted by its classes."""
    if len(folders) == 2:
        return [(f"{folder.name}-1", *halved(folder)) for folder in folders]
    splits = [shuffled(part, seed=0) for part in read_splits(folders[0])]
    half = (labels_of(splits[0]).max() + 1) // 2
    return [
        (f"{folders[0].name}-{1 + site}", *(where(part, (labels_of(part) >= half) == site) for part in splits))
        for site in (0, 1)
    ]


def combine(options):
    """The unlabelled images are among those that the sites learned."""
    names, trains, tests = zip(*sites_of(options.data), strict=True)
    folders = [options.models / name for name in names]
    sites = [
        taught(folder, lambda: AutoContinualModel.from_preset("fast"), train)
        for folder, train in zip(folders, trains, strict=True)
    ]
    in_turn = taught(
        options.models / "-then-".join(names), lambda: AutoContinualModel.from_pretrained(folders[0]), trains[1]
    )
    images = [image for train in trains for image in train.shuffle(seed=0)[: UNLABELLED_IMAGES // 2]["image"]]
    models = {"combined": continual_prompts.combine(sites, images), "in turn": in_turn}
    return {name: measured(model, tests) for name, model in models.items()}


def move(options):
    """Of half of the classes, every other training image is learned. The rest are the unlabelled ones."""
    train, test = halved(options.data[0])
    labelled, unlabelled = (by_place(train, lambda place, own=own: place % 2 == own) for own in (0, 1))

    def on(base):
        def start():
            return get_continual_model(AutoModel.from_pretrained(base), ContinualLoraConfig(image_size=IMAGE_SIZE))

        return taught(options.models / f"{options.data[0].name}-{Path(base).name}", start, labelled)

    models = {"small": on(SMALL), "large": on(LARGE)}
    models["moved up"] = models["small"].move_to(LARGE, unlabelled, IMAGE_SIZE)
    models["moved down"] = models["large"].move_to(SMALL, unlabelled, IMAGE_SIZE)
    return {name: measured(model, [test]) for name, model in models.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["combine", "move"])
    parser.add_argument("models", type=Path)
    parser.add_argument("data", type=Path, nargs="+", help="folders with train.parquet and test.parquet")
    options = parser.parse_args()
    print(json.dumps(globals()[options.action](options)))
