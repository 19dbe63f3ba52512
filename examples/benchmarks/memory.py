"""Peak memory of `learn` on 5,000 and on 50,000 image files. The ViT is tiny and random, so that the data dominates."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import ViTConfig, ViTImageProcessorPil, ViTModel

CLASSES = 10
SIZE = 48
FEATURES = 96


def write_images(folder, count):
    rng = np.random.default_rng(0)
    for index in range(count):
        path = folder / str(index % CLASSES) / f"{index}.bmp"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(SIZE, SIZE, 3), dtype=np.uint8)).save(path)


def peak_megabytes(*arguments):
    process = subprocess.Popen([sys.executable, "-m", "continual_prompts", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("learn failed")
    return usage.ru_maxrss / 1024  # Linux counts kilobytes


with tempfile.TemporaryDirectory() as name:
    root = Path(name)
    shape = {"hidden_size": FEATURES, "intermediate_size": FEATURES, "num_hidden_layers": 1, "num_attention_heads": 2}
    ViTModel(ViTConfig(image_size=SIZE, patch_size=16, **shape)).save_pretrained(root / "base")
    ViTImageProcessorPil(size=SIZE).save_pretrained(root / "base")
    for count in (5_000, 50_000):
        write_images(images := root / f"images-{count}", count)
        peak = peak_megabytes("learn", root / f"model-{count}", images, "--base", root / "base", "--epochs", "1")
        features = count * FEATURES * 4 / 2**20
        pixels = count * SIZE**2 * 3 / 2**20
        print(f"{count:6} images: peak {peak:.0f} MB (features {features:.0f} MB, pixels {pixels:.0f} MB)")
