"""The tensors that one more model adds to a loaded base, and its time, with and without `compact=True`.

python examples/benchmarks/many_models.py models/balanced-cars-small cars-small
"""

import argparse
import gc
import json

import torch
from presets import halved, timed
from transformers import AutoModel

from continual_prompts import ContinualModel
from continual_prompts.storage.hub import open_model


def megabytes():
    """Of all living tensors, but for the files that are mapped and have not been read."""
    gc.collect()
    tensors = (one for one in gc.get_objects() if issubclass(type(one), torch.Tensor) and one.dtype != torch.uint8)
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values()) / 1e6


def measure(base, folder, test, compact):
    before = megabytes()
    model = ContinualModel.from_pretrained(base, folder, compact=compact)
    answers, milliseconds = timed(lambda images: [best["label"] for (best,) in model.predict(images)], test)
    encoder = sum(one.nbytes for one in model.method.backbone.plain_image.parameters()) / 1e6
    return answers, {"compact": compact, "mb": megabytes() - before, "encoder_mb": encoder, "ms": milliseconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", help="a folder with train.parquet and test.parquet")
    options = parser.parse_args()
    base = AutoModel.from_pretrained(open_model(options.model).manifest.base.name)
    test = halved(options.data)[1].shuffle(seed=0).select(range(128))
    (usual, first), (rounded, second) = (measure(base, options.model, test, compact) for compact in (False, True))
    print(json.dumps([first, second | {"same_answers": float((usual == rounded).mean())}]))
