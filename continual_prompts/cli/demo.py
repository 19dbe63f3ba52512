"""`continual-prompts demo`: a short program on the public interface."""

import sys
import tempfile
from argparse import Namespace

import numpy as np
from datasets import Dataset
from PIL import Image
from transformers import AutoModel

from ..api import (
    AutoContinualModel,
    ContinualTrainer,
    RainbowPromptConfig,
    SimpleCILConfig,
    TrainingConfig,
    get_continual_model,
)
from ..utils.extras import require_extra
from .output import show

BASE = "facebook/dinov2-small"
IMAGE_SIZE = 70
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TASKS = [NAMES[start : start + 2] for start in range(0, 10, 2)]
TRAINING_IMAGES = slice(0, 40)  # of each digit
TEST_IMAGES = slice(40, 70)


def demo(options: Namespace) -> None:
    require_extra("demo", "sklearn", "The demo's digits")
    base = AutoModel.from_pretrained(BASE)
    training = TrainingConfig(augmentation="none")  # digits do not mirror
    model = get_continual_model(base, RainbowPromptConfig(image_size=IMAGE_SIZE))
    trainers = {
        "RainbowPrompt": ContinualTrainer(model, training),
        "no prompts (class means)": ContinualTrainer(get_continual_model(base, SimpleCILConfig(image_size=IMAGE_SIZE))),
    }
    rows = []
    for names in TASKS:
        task = " and ".join(names)
        data = digits(names, TRAINING_IMAGES)
        for trainer in trainers.values():
            trainer.train_task(data, task)
        test = digits(model.class_names, TEST_IMAGES)
        accuracies = {method: trainer.evaluate(test).accuracy for method, trainer in trainers.items()}
        print(", ".join(f"{method}: {accuracy:.1%}" for method, accuracy in accuracies.items()), file=sys.stderr)
        rows.append({"after task": task, "classes": len(model.class_names), **accuracies})

    unseen = digits(NAMES, slice(-1, None))[:]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        predictions = AutoContinualModel.from_pretrained(folder).predict(unseen["image"])
    answers = [{"digit": name, **top[0]} for name, top in zip(unseen["label"], predictions, strict=True)]
    summary = f"Accuracy on all digits learned so far ({BASE} at {IMAGE_SIZE} px, scikit-learn's digits):"
    show(options.format, {"accuracy": rows, "predictions": answers}, rows, summary)
    if options.format == "table":
        show("table", None, answers, "\nSaved, reloaded and asked about one more image of each digit:")


def digits(names: list[str], part: slice) -> Dataset:
    """The given part of each named digit's 8 × 8 images."""
    from sklearn.datasets import load_digits

    source = load_digits()
    levels = (source.images * 255 / 16).astype(np.uint8)
    rows = [
        (Image.fromarray(image), name) for name in names for image in levels[source.target == NAMES.index(name)][part]
    ]
    return Dataset.from_dict({"image": [image for image, _ in rows], "label": [name for _, name in rows]})
