"""Learn clips that are made from real images, by panning and zooming. No class depends on motion.

python examples/benchmarks/clips.py path/to/cifar100-small
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import av
import numpy as np
from datasets import Dataset
from PIL import Image
from transformers import AutoModel

from continual_prompts import ContinualTrainer, RainbowPromptConfig, SimpleCILConfig, get_continual_model

TASKS = [range(5), range(5, 10)]
TRAINING_CLIPS = 15  # of each class
TEST_CLIPS = 10
SIZE = 112
FRAMES = 24


def write_clip(path, image, rng):
    """The view glides from one random window of the image to another."""
    start, end = (np.array([0, 0, 1, 1]) + rng.uniform(0, 0.15, 4) * [1, 1, -1, -1] for _ in range(2))
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", rate=12, width=SIZE, height=SIZE)
        for box in np.linspace(start, end, FRAMES) * np.tile(image.size, 2):
            view = image.resize((SIZE, SIZE), Image.Resampling.BICUBIC, tuple(box))
            container.mux(stream.encode(av.VideoFrame.from_image(view)))
        container.mux(stream.encode())


def write_clips(folder, dataset, labels, count):
    rng = np.random.default_rng(0)
    for label in labels:
        rows = np.flatnonzero(np.array(dataset["label"][:]) == label)[:count]
        for index, image in enumerate(dataset[rows]["image"]):
            write_clip(folder / dataset.features["label"].int2str(label) / f"{index}.mp4", image, rng)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.parquet and test.parquet")
    data = parser.parse_args().data
    train, test = (Dataset.from_parquet(str(data / f"{split}.parquet")) for split in ("train", "test"))
    base = AutoModel.from_pretrained("facebook/dinov2-small")
    with tempfile.TemporaryDirectory() as root:
        tasks = [write_clips(Path(root, str(labels[0])), train, labels, TRAINING_CLIPS) for labels in TASKS]
        held_out = write_clips(Path(root, "test"), test, range(TASKS[-1].stop), TEST_CLIPS)
        for config_class in (SimpleCILConfig, RainbowPromptConfig):
            started = time.perf_counter()
            trainer = ContinualTrainer(get_continual_model(base, config_class(image_size=SIZE)))
            for task in tasks:
                trainer.train_task(task)
            report = trainer.evaluate(held_out)
            result = {"config": config_class.__name__, "accuracy": report.accuracy, **report.per_task}
            print(json.dumps(result | {"seconds": round(time.perf_counter() - started)}), flush=True)


if __name__ == "__main__":
    main()
