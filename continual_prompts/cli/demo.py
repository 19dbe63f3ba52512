"""`continual-prompts demo`: a short program on the public interface."""

import sys
import tempfile
from argparse import Namespace
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from PIL import Image
from transformers import AutoModel

from ..api import (
    AutoContinualModel,
    ContinualModel,
    ContinualTrainer,
    RainbowPromptConfig,
    get_continual_model,
)
from ..utils.extras import require_extra
from .output import show

BASE = "facebook/dinov2-small"
IMAGE_SIZE = 84
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TASKS = [NAMES[start : start + 2] for start in range(0, 10, 2)]
TRAINING_IMAGES = slice(0, 80)  # of each digit
TEST_IMAGES = slice(80, 110)

Features = tuple[np.ndarray, np.ndarray]  # [images, size], and their labels


def demo(options: Namespace) -> None:
    require_extra("demo", "sklearn", "The demo's digits")
    base = AutoModel.from_pretrained(BASE)
    model = get_continual_model(base, RainbowPromptConfig(image_size=IMAGE_SIZE))
    trainer = ContinualTrainer(model)
    stock_training = stock_features(base, model, digits(NAMES, TRAINING_IMAGES))
    stock_test = stock_features(base, model, digits(NAMES, TEST_IMAGES))
    rows = []
    for names in TASKS:
        task = " and ".join(names)
        trainer.train_task(digits(names, TRAINING_IMAGES), task)
        accuracies = {
            "RainbowPrompt": trainer.evaluate(digits(model.class_names, TEST_IMAGES)).accuracy,
            "stock features and scikit-learn": scikit_learn_accuracy(stock_training, stock_test, model.class_names),
        }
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


@torch.no_grad()
def stock_features(base: Any, model: ContinualModel, data: Dataset) -> Features:
    """The base model's own class tokens, of the pixels that `model` sees."""
    batches = [base(model.preprocess(batch["image"])).last_hidden_state[:, 0] for batch in data.iter(32)]
    return torch.cat(batches).double().numpy(), np.array(data["label"][:])


def scikit_learn_accuracy(training: Features, test: Features, names: list[str]) -> float:
    """The usual way: keep every image's feature, and fit linear discriminant analysis again on all classes so far."""
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    def of_named_classes(features: np.ndarray, labels: np.ndarray) -> Features:
        is_named = np.isin(labels, names)
        return features[is_named], labels[is_named]

    analysis = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto").fit(*of_named_classes(*training))
    return float(analysis.score(*of_named_classes(*test)))


def digits(names: list[str], part: slice) -> Dataset:
    """The given part of each named digit's 8 × 8 images."""
    from sklearn.datasets import load_digits

    source = load_digits()
    levels = (source.images * 255 / 16).astype(np.uint8)
    rows = [
        (Image.fromarray(image), name) for name in names for image in levels[source.target == NAMES.index(name)][part]
    ]
    return Dataset.from_dict({"image": [image for image, _ in rows], "label": [name for _, name in rows]})
