"""Whole calls, decoding included, in units of F: one plain `transformers` forward of the same images.

F is timed just before and just after each call, at the call's precision. The weights are random, so nothing is
downloaded. With --model and --data, a trained model's `predict` is timed on real images instead.
"""

import argparse
import copy
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate import Accelerator
from literal import LiteralRainbowPrompt
from measuring import measure, seconds_of
from random_models import pretend_tasks, random_base, wrap, write_task
from transformers import AutoModel

from continual_prompts import (
    ContinualLoraConfig,
    ContinualModel,
    ContinualTrainer,
    ProTPSConfig,
    RainbowPromptConfig,
    TrainingConfig,
    load_images,
)
from continual_prompts.backbones.backbone import _OneDNNLinear
from continual_prompts.data.sources.splits import EVALUATION_SPLITS
from continual_prompts.learning.active_task import ActiveTask
from continual_prompts.predicting.predictor import Predictor
from continual_prompts.storage.folder import open_folder
from continual_prompts.training.config import training_dtype
from continual_prompts.training.loop import TrainingLoop
from continual_prompts.utils.devices import DTYPES, quickest_batch_size

DEVICE = Accelerator().device
EPOCHS = 8
CLASSIFIER = "statistics"  # of RainbowPrompt and ProTPS, since it has a second pass to time
BATCH_SIZE = quickest_batch_size(DEVICE)  # of F
FORWARDS = 1 if DEVICE.type == "cpu" else 20
CPU_IMAGES = {"ViT-B/16": 48, "CLIP L/14": 32, "SigLIP, small images": 200, "SigLIP": 100}  # in a task
IMAGES = 500  # on a GPU, or with a small base
PHASES = {"queries": (ActiveTask, "__init__"), "steps": (TrainingLoop, "run"), "statistics": (ActiveTask, "finish")}


class Bench:
    def __init__(self, base, pixels):
        self.forward = getattr(base, "vision_model", base)
        self.pixels = pixels.to(DEVICE)

    def f(self, dtype):
        """Seconds an image: the best of a few batches, which is the hardest unit to be measured against."""
        with torch.no_grad(), torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            return min(seconds_of(self.forward, self.pixels) for _ in range(1 + FORWARDS)) / len(self.pixels)

    def report(self, title, images, function, *arguments, dtype=torch.float32, phases=None):
        """Print the call's cost for each of `images`, and return it in F."""
        before = self.f(dtype)
        (seconds, megabytes) = measure(function, *arguments)
        after = self.f(dtype)
        unit = images * (before + after) / 2
        parts = ", ".join(f"{name} {spent / unit:.2f}" for name, spent in (phases or {}).items())
        kind = str(dtype).removeprefix("torch.")
        figures = f"{seconds / unit:5.2f} F {1000 * seconds / images:8.2f} ms {megabytes:6.0f} MB"
        print(f"  {title:52}{kind:9}{figures}  {parts}".rstrip(), flush=True)
        return seconds / unit

    def learn(self, title, model, folder, config):
        dtype = training_dtype(config.precision, "no", DEVICE)
        spent = {}
        with timed_phases(spent):
            images = EPOCHS * len(files_in(folder))
            train_task = ContinualTrainer(model, config).train_task
            self.report(f"learn, {title}", images, train_task, folder, dtype=dtype, phases=spent)

    def predict(self, title, model, images, threshold):
        model.config.second_pass_threshold = threshold
        model.predict(images[:2])
        return self.report(f"predict, {title}", len(images), model.predict, images)


def timed_phases(spent):
    """While this is open, `spent` adds up the seconds of each phase of learning."""

    def timed(name, function):
        def run(*arguments, **keywords):
            started = time.perf_counter()
            result = function(*arguments, **keywords)  # each phase ends by fetching a result, so the device is idle
            spent[name] = spent.get(name, 0) + time.perf_counter() - started
            return result

        return run

    patches = ExitStack()
    for name, (owner, attribute) in PHASES.items():
        patches.enter_context(patch.object(owner, attribute, timed(name, getattr(owner, attribute))))
    return patches


def files_in(folder):
    return sorted(folder.rglob("*.jpg"))


def prepare(name, config, root):
    """A base, a new model on it, their bench, and the folders of a first and a later task."""
    base = random_base(name, DEVICE)
    count = CPU_IMAGES.get(name, IMAGES) if DEVICE.type == "cpu" else IMAGES
    model = wrap(base, name, config)
    folders = [write_task(root / str(task), task, count) for task in (0, 999)]
    print(f"{name} at {model.config.image_size} px, {type(config).__name__}, tasks of {count} images")
    return base, model, Bench(base, model.preprocess(files_in(folders[0])[:BATCH_SIZE])), *folders


def at_task(model, number):
    """A copy that is about to learn its task `number`."""
    shared_weights = {id(parameter): parameter for parameter in model.parameters()}
    return pretend_tasks(copy.deepcopy(model, shared_weights), number - 1)


def preset(name, root, training):
    base, model, bench, first, later = prepare(name, ContinualLoraConfig(), root)
    warming_up = ContinualTrainer(wrap(base, name, ContinualLoraConfig()), TrainingConfig(steps=2))
    warming_up.train_task(first)  # a GPU loads each kernel at its first call
    bench.learn("task 1", model, first, training)
    bench.learn("task 2", model, later, training)
    images = files_in(first) + files_in(later)
    for precision in ["fp32"] if DEVICE.type == "cpu" else ["fp32", "bf16"]:
        predict = partial(model.predict, precision=precision)
        predict(images[:BATCH_SIZE])
        bench.report("predict", len(images), predict, images, dtype=DTYPES[precision])


def rainbow(name, root, training):
    base, model, bench, first, later = prepare(name, RainbowPromptConfig(classifier=CLASSIFIER), root)
    bench.learn("task 1 (with the LoRA)", model, first, training)
    bench.learn("task 10", model := at_task(model, 10), later, training)
    for title, threshold in [("no second pass", 0), ("every image twice", 1)]:
        bench.predict(title, model, files_in(later), threshold)

    del model  # or it would count towards the baseline's memory
    paper = wrap(base, name, RainbowPromptConfig(classifier="paper"))
    ContinualTrainer(paper, TrainingConfig(steps=1)).train_task(first)
    literal = LiteralRainbowPrompt(at_task(paper, 10), base)
    literal.predict(files_in(later)[:2])
    bench.report("baseline: predict", len(files_in(later)), literal.predict, files_in(later))
    literal.begin_task(later)
    bench.report("baseline: the steps of task 10", len(files_in(later)), literal.train_epoch)


def growth(name, root, training):
    _, model, bench, first, later = prepare(name, RainbowPromptConfig(classifier=CLASSIFIER), root)
    ContinualTrainer(model, TrainingConfig(steps=1)).train_task(first)
    sizes = [task.file.size for task in model.bundle().manifest.tasks]
    config = replace(training, epochs=2)
    steps = {10: [], 100: []}
    predictions = {10: [], 100: []}
    for number in (10, 100) * 2:  # in turns, and the better of each
        with timed_phases(spent := {}):
            ContinualTrainer(grown := at_task(model, number), config).train_task(later)
        steps[number].append(spent["steps"])
        predictions[number].append(bench.predict(f"{number} tasks, every image twice", grown, files_in(later)[:32], 1))
    for title, costs in [("a training step", steps), ("predicting", predictions)]:
        print(f"  {title} at task 100, against task 10: {min(costs[100]) / min(costs[10]):.2f} times")
    sizes.append(grown.bundle().manifest.tasks[-1].file.size)
    print(f"  task files: {sizes[0] / 1e6:.2f} MB for the first, {sizes[1] / 1e6:.2f} MB for a later one")


def protps(name, root, training):
    _, model, bench, first, later = prepare(name, ProTPSConfig(classifier=CLASSIFIER), root)
    ContinualTrainer(model, TrainingConfig(steps=1)).train_task(write_task(root / "small", 0, 10))
    bench.learn("task 10", hundred := at_task(model, 10), later, training)
    bench.predict("100 classes, text for every image", hundred, files_in(first), 1)
    bench.predict("1,000 classes, text for every image", at_task(model, 101), files_in(first), 1)
    hundred.predictor = Predictor(hundred.method)  # which answers by the method's own classifier
    bench.predict('100 classes, classifier="paper"', hundred, files_in(first), 1)


def trained(folder, data):
    base = AutoModel.from_pretrained(open_folder(Path(folder)).manifest.base.name).to(DEVICE)
    model = ContinualModel.from_pretrained(base, folder)
    source = load_images(data, split=EVALUATION_SPLITS)
    images = [source.image(row) for row in range(len(source))]  # not decoded yet
    bench = Bench(base, model.preprocess(images[:BATCH_SIZE]))
    usual = model.config.second_pass_threshold
    answers = []

    def predict():
        answers[:] = model.predict(images)

    for threshold in (usual, 0, 1):
        model.config.second_pass_threshold = threshold
        bench.report(f"predict, threshold {threshold}", len(images), predict)
        right = sum(top[0]["label"] == label for top, label in zip(answers, source.labels, strict=True))
        print(f"    accuracy {right / len(images):.2%}")
        if threshold == 0:
            unsure = sum(top[0]["score"] < usual for top in answers)
            print(f"    at {usual}, {unsure / len(images):.1%} of the images take the second pass")


CASES = {
    "fast": (preset, "dinov2-small"),
    "balanced": (preset, "SigLIP, small images"),
    "best": (preset, "SigLIP"),
    "small": (rainbow, "dinov2-small"),
    "base": (rainbow, "ViT-B/16"),
    "growth": (growth, "ViT-B/16"),
    "protps": (protps, "CLIP L/14"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--precision", default="auto", help="of the training steps")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--stock-products", action="store_true", help="without oneDNN, which helps AMD processors")
    parser.add_argument("--model", help="a trained model's folder")
    parser.add_argument("--data", help="its labelled test images")
    options = parser.parse_args()
    if bool(options.model) != bool(options.data):
        parser.error("--model and --data go together")
    if options.stock_products:
        _OneDNNLinear.forward = torch.nn.Linear.forward
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"CPU, {torch.get_num_threads()} threads")
    if options.model:
        return trained(options.model, options.data)
    training = TrainingConfig(epochs=EPOCHS, precision=options.precision, compile=options.compile)
    for case, name in map(CASES.get, options.cases):
        with tempfile.TemporaryDirectory() as root:
            case(name, Path(root), training)


if __name__ == "__main__":
    main()
