"""How many copies and bursts are recognised, how many distinct images are joined, and how the time grows.

python examples/benchmarks/scenes.py path/to/cars-small path/to/cards-small
"""

import io
import random
import sys
import time

import numpy as np
from PIL import ImageEnhance

from continual_prompts import load_images
from continual_prompts.data.images.scenes import HASH_BYTES, as_array, scene_numbers

COPIES = 500
BURSTS = 20
FRAMES = 10


def copy_of(image, rng):
    scale = rng.choice([0.5, 0.75, 1, 1.5])
    file = io.BytesIO()
    resized = image.resize((round(scale * image.width), round(scale * image.height)), rng.randint(1, 4))
    resized.save(file, rng.choice(["jpeg", "webp"]), quality=rng.choice([40, 60, 75, 90]))
    return file.getvalue()


def frame_of(image, rng):
    """Up to 3% is cut from each side, and the brightness changes by up to 10%."""
    left, top, right, bottom = (rng.uniform(0, 0.03) * edge for edge in 2 * image.size)
    moved = image.resize(image.size, box=(left, top, image.width - right, image.height - bottom))
    return ImageEnhance.Brightness(moved).enhance(rng.uniform(0.9, 1.1))


def numbers_of(*parts):
    images = parts[0].joined(parts)
    numbers = scene_numbers(as_array(images.perceptual_hashes), images.checksums, images.labels)
    return np.split(numbers, np.cumsum([len(part) for part in parts[:-1]]))


def measure(folder):
    rng = random.Random(0)
    train, test = (load_images(folder, split=split) for split in ("train", "test"))
    chosen = [(train.frames(index)[0], train.labels[index]) for index in rng.sample(range(len(train)), COPIES)]
    learned, copies = numbers_of(train, load_images([(copy_of(image, rng), label) for image, label in chosen]))
    print(f"{folder}: {np.isin(copies, learned).mean():.1%} of the copies are found")
    for name, parts in {"training": [train], "test": [test], "all": [train, test]}.items():
        numbers = np.concatenate(numbers_of(*parts))
        print(f"  {1 - len(set(numbers)) / len(numbers):.2%} of {name} images are joined to another")
    frames = [(frame_of(image, rng), label) for image, label in chosen[:BURSTS] for _ in range(FRAMES)]
    print(f"  {BURSTS} bursts of {FRAMES} frames count as {len(set(*numbers_of(load_images(frames))))} scenes")


def main():
    for folder in sys.argv[1:]:
        measure(folder)
    for count in (10_000, 100_000):
        hashes = np.random.default_rng(0).integers(256, size=(count, HASH_BYTES), dtype=np.uint8)
        started = time.process_time()
        scene_numbers(hashes, range(count), [str(row % 100) for row in range(count)])
        print(f"{count:,} hashes are grouped in {time.process_time() - started:.1f} CPU s")


if __name__ == "__main__":
    main()
