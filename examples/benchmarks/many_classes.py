"""Learn, save, load and predict very many classes, and print the time and the peak memory.

The base is one random layer on tiny images, with dinov2-small's feature size, so that the classes are what costs:
python examples/benchmarks/many_classes.py 10000
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from datasets import Dataset
from measuring import resident_megabytes, seconds_of
from PIL import Image

from continual_prompts import ContinualModel, ContinualTrainer, RainbowPromptConfig, TrainingConfig, get_continual_model

EDGE = 16  # pixels
IMAGES_PER_CLASS = 9  # the fewest that fill all of a class's directions
PREDICTED = 1000


def pictures(number, count, seed):
    """Noisy copies of one class's pattern."""
    pattern = np.random.default_rng(number).uniform(40, 215, (EDGE, EDGE, 3))
    noise = np.random.default_rng([number, seed]).normal(0, 40, (count, EDGE, EDGE, 3))
    return [Image.fromarray(pixels) for pixels in (pattern + noise).clip(0, 255).astype(np.uint8)]


def task(numbers):
    images = [image for number in numbers for image in pictures(number, IMAGES_PER_CLASS, seed=1)]
    return Dataset.from_dict({"image": images, "label": np.repeat(numbers, IMAGES_PER_CLASS)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", type=int)
    parser.add_argument("--tasks", type=int, default=10)
    options = parser.parse_args()

    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 384, "num_hidden_layers": 1, "image_size": EDGE, "patch_size": 8}
    base = transformers.ViTModel(transformers.ViTConfig(**sizes))
    model = get_continual_model(base, RainbowPromptConfig(), transformers.ViTImageProcessorPil(size=EDGE))
    trainer = ContinualTrainer(model, TrainingConfig(steps=10))
    parts = np.array_split(np.arange(options.classes), options.tasks)
    learning = sum(trainer.train_task(task(numbers)).seconds for numbers in parts)

    numbers = np.linspace(0, options.classes - 1, PREDICTED).astype(int).tolist()
    asked = [pictures(number, 1, seed=2)[0] for number in numbers]
    with tempfile.TemporaryDirectory() as folder:
        saving = seconds_of(model.save_pretrained, folder)
        megabytes = sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors")) / 1e6
        del model, trainer
        loaded = ContinualModel.from_pretrained(base, folder)
    predictions = []
    predicting = seconds_of(lambda: predictions.extend(loaded.predict(asked)))
    accuracy = np.mean([best["label"] == str(number) for (best,), number in zip(predictions, numbers, strict=True)])
    print(
        f"{options.classes:,} classes: learning {learning:.0f} s, saving {saving:.1f} s, "
        f"predicting {1000 * predicting / PREDICTED:.1f} ms an image at {accuracy:.1%}, "
        f"{megabytes:.0f} MB saved, peak memory {resident_megabytes('VmHWM'):.0f} MB"
    )


if __name__ == "__main__":
    main()
