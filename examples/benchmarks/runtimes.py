"""A saved model's accuracy and CPU time in each way that it can run, on one thread. OpenVINO is optional.

python examples/benchmarks/runtimes.py MODEL_DIR path/to/test.parquet
python examples/benchmarks/runtimes.py MODEL_DIR path/to/test.parquet --ways predict whole
"""

import argparse
import statistics
import tempfile
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from transformers import AutoModel

from continual_prompts import AutoContinualModel, export_onnx, load_images
from continual_prompts.backbones.families import stock_forward
from continual_prompts.utils.modules import shallow_copy

BATCH_SIZE = 16


def by_predict(model, precision="fp32"):
    return lambda images: [best["label"] for (best,) in model.predict(images, threshold=0, precision=precision)]


def without_glance(model):
    model = shallow_copy(model)
    model.predictor = model.predictor.without_glance()
    return by_predict(model)


@cache
def exported(model, int8):
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, path := Path(folder, "model.onnx"), preprocess=False, int8=int8)
        return path.read_bytes()


def by_file(model, logits_of, int8):
    def answer(images):
        batches = model.preprocess(images).split(1 if int8 else BATCH_SIZE)
        logits = np.concatenate([logits_of(batch.numpy()) for batch in batches])
        return [model.class_names[place] for place in logits.argmax(axis=1)]

    return answer


def by_onnxruntime(model, int8=False):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(exported(model, int8), settings)
    return by_file(model, lambda batch: session.run(["logits"], {"pixel_values": batch})[0], int8)


def by_openvino(model, int8=False):
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(exported(model, int8)), "CPU", settings)
    return by_file(model, lambda batch: compiled(batch)["logits"], int8)


WAYS = {
    "predict": by_predict,
    "whole": without_glance,
    "bf16": partial(by_predict, precision="bf16"),
    "onnxruntime": by_onnxruntime,
    "onnxruntime-int8": partial(by_onnxruntime, int8=True),
    "openvino": by_openvino,
    "openvino-int8": partial(by_openvino, int8=True),
}


@torch.no_grad()
def timed(function, images):
    """Its result, and its CPU milliseconds for one image."""
    function(images[:1])
    started = time.process_time()
    result = function(images)
    return result, 1000 * (time.process_time() - started) / len(images)


def share_equal(some, others):
    return statistics.fmean(one == other for one, other in zip(some, others, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=["predict", "onnxruntime", "onnxruntime-int8"])
    options = parser.parse_args()

    torch.set_num_threads(1)
    model = AutoContinualModel.from_pretrained(options.model)
    forward = partial(stock_forward, AutoModel.from_pretrained(model.method.backbone.name))
    test = load_images(options.data)
    test = test.where(label in model.class_names for label in test.labels)
    images = [test.image(index) for index in range(len(test))]
    first = None
    for way in options.ways:
        answers, milliseconds = timed(WAYS[way](model), images)
        _, plain = timed(forward, model.preprocess(images[:BATCH_SIZE]))
        first = first or answers
        print(
            f"{way}: accuracy {share_equal(answers, test.labels):.1%} on {len(images)} images, "
            f"{share_equal(answers, first):.1%} as the first, {milliseconds:.0f} ms, {milliseconds / plain:.2f} F",
            flush=True,
        )


if __name__ == "__main__":
    main()
