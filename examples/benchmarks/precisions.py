"""A saved model's accuracy and CPU time in each precision, and as an int8 ONNX file, on one thread.

python examples/benchmarks/precisions.py MODEL_DIR path/to/test.parquet
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import onnxruntime
import torch

from continual_prompts import AutoContinualModel, export_onnx, load_images
from continual_prompts.utils.devices import quickest_dtype


def by_predict(model, precision, images):
    return [best["label"] for (best,) in model.predict(images, threshold=0, precision=precision)]


def by_onnx(model, session, images):
    logits = (session.run(["logits"], {"pixel_values": model.preprocess([image]).numpy()})[0] for image in images)
    return [model.class_names[one.argmax()] for one in logits]


def int8_session(model):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(model, Path(folder, "model.onnx"), preprocess=False, int8=True)
        return onnxruntime.InferenceSession(Path(folder, "model.onnx"), settings)


def share_equal(some, others):
    return statistics.fmean(one == other for one, other in zip(some, others, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    options = parser.parse_args()

    torch.set_num_threads(1)
    model = AutoContinualModel.from_pretrained(options.model)
    test = load_images(options.data)
    test = test.where(label in model.class_names for label in test.labels)
    images = [test.image(index) for index in range(len(test))]
    has_bfloat16 = quickest_dtype(model.device) == torch.bfloat16
    precisions = ["fp32", "bf16"] if has_bfloat16 else ["fp32"]
    ways = {precision: partial(by_predict, model, precision) for precision in precisions}
    ways["int8 ONNX"] = partial(by_onnx, model, int8_session(model))
    answers = {}
    for name, answer in ways.items():
        started = time.process_time()
        answers[name] = answer(images)
        milliseconds = 1000 * (time.process_time() - started) / len(images)
        print(
            f"{name}: accuracy {share_equal(answers[name], test.labels):.1%} on {len(images)} images, "
            f"{share_equal(answers[name], answers['fp32']):.1%} as in fp32, {milliseconds:.0f} ms an image",
            flush=True,
        )


if __name__ == "__main__":
    main()
