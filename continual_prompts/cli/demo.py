"""`continual-prompts demo`: a short program on the public interface."""

import sys
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModel

from ..api import AutoContinualModel, ContinualModel, ContinualTrainer
from ..methods.presets import PRESETS
from ..utils.extras import require_extra
from .output import show

PRESET = "fast"
BASE = PRESETS[PRESET]["base"]
IMAGE_SIZE = 84
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TRAINING_IMAGES = slice(0, 80)  # of each digit
TEST_IMAGES = slice(80, 110)


def demo(options: Namespace) -> None:
    require_extra("demo", "sklearn", "The demo's digits")
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    base = AutoModel.from_pretrained(BASE)
    model = AutoContinualModel.from_preset(PRESET, image_size=IMAGE_SIZE)
    trainer = ContinualTrainer(model)
    stock_training, training_labels = stock_features(base, model, digits(NAMES, TRAINING_IMAGES))
    stock_test, test_labels = stock_features(base, model, digits(NAMES, TEST_IMAGES))
    rows = []
    for names in zip(NAMES[::2], NAMES[1::2], strict=True):
        task = " and ".join(names)
        trainer.train_task(digits(names, TRAINING_IMAGES), task)
        # The usual way: keep every image's feature, and fit linear discriminant analysis again on all classes so far.
        kept = np.isin(training_labels, model.class_names)
        asked = np.isin(test_labels, model.class_names)
        usual = LinearDiscriminantAnalysis("lsqr", shrinkage="auto").fit(stock_training[kept], training_labels[kept])
        accuracies = {
            "continual-prompts": trainer.evaluate(digits(model.class_names, TEST_IMAGES)).accuracy,
            "stock features and scikit-learn": float(usual.score(stock_test[asked], test_labels[asked])),
        }
        print(", ".join(f"{method}: {accuracy:.1%}" for method, accuracy in accuracies.items()), file=sys.stderr)
        rows.append({"after task": task, "classes": len(model.class_names), **accuracies})

    unseen = [image for image, _ in digits(NAMES, slice(-1, None))]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        predictions = AutoContinualModel.from_pretrained(folder).predict(unseen)
    answers = [
        {"digit": name, "label": best["label"], "score": best["score"]}
        for name, (best,) in zip(NAMES, predictions, strict=True)
    ]
    summary = f"Accuracy on all digits learned so far ({BASE} at {IMAGE_SIZE} px, scikit-learn's digits):"
    show(options.format, {"accuracy": rows, "predictions": answers}, rows, summary)
    if options.format == "table":
        show("table", None, answers, "\nSaved, reloaded and asked about one more image of each digit:")


@torch.no_grad()
def stock_features(base: Any, model: ContinualModel, pairs: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The base model's own class tokens, of the pixels that `model` sees, and their labels."""
    images, labels = zip(*pairs, strict=True)
    batches = [base(pixel_values).last_hidden_state[:, 0] for pixel_values in model.preprocess(images).split(32)]
    return torch.cat(batches).double().numpy(), np.array(labels)


def digits(names: Sequence[str], part: slice) -> list[tuple[Image.Image, str]]:
    """The given part of each named digit's 8 × 8 images, with their labels."""
    from sklearn.datasets import load_digits

    source = load_digits()
    levels = (source.images * 255 / 16).astype(np.uint8)
    return [(Image.fromarray(one), name) for name in names for one in levels[source.target == NAMES.index(name)][part]]
