"""Accuracy against cost: a preset after ten tasks, or a base's stock features with scikit-learn's LDA.

    python examples/benchmarks/presets.py run results.jsonl fast cars-small cards-small
    python examples/benchmarks/presets.py run results.jsonl facebook/dinov2-small@112 cars-small cards-small
    python examples/benchmarks/presets.py draw results.jsonl presets.svg

A data set of more than 40 classes is cut to half of them. Each result is one more line of the file.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from accuracy import labels_of, read_splits, shuffled, where
from matplotlib.figure import Figure
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from transformers import AutoModel

from continual_prompts import AutoContinualModel, ContinualTrainer, SimpleCILConfig, get_continual_model
from continual_prompts.methods.presets import PRESETS

TASKS = 10
STYLES = {
    "preset": {"color": "#2563eb", "marker": "o", "label": "Our presets, after ten tasks"},
    "bound": {"color": "#2563eb", "marker": "_", "s": 160, "label": "Bound: the preset with all classes at once"},
    "stock": {"color": "#c2410c", "marker": "s", "s": 22, "label": "Stock features and LDA, with all classes at once"},
}


def halved(folder):
    train, test = (shuffled(part, seed=0) for part in read_splits(folder))
    classes = labels_of(train).max() + 1
    classes = classes // 2 if classes > 40 else classes
    return [where(part, labels_of(part) < classes) for part in (train, test)]


def timed(function, dataset):
    """Its results for batches of images, and its CPU milliseconds for one image."""
    started = time.process_time()
    results = [function(batch["image"]) for batch in dataset.iter(64)]
    return np.concatenate(results), 1000 * (time.process_time() - started) / len(dataset)


def run_preset(name, tasks, train, test, folder):
    model = AutoContinualModel.from_preset(name)
    trainer = ContinualTrainer(model)
    task_of = labels_of(train) * tasks // (labels_of(train).max() + 1)
    started = time.process_time()
    outcomes = [trainer.train_task(where(train, task_of == task)).adaptation for task in range(tasks)]
    seconds = time.process_time() - started
    if folder:
        model.save_pretrained(folder)
    answers, milliseconds = timed(lambda images: [best["label"] for (best,) in model.predict(images)], test)
    accuracy = np.mean(answers == np.array(test.features["label"].names)[labels_of(test)])
    return {"accuracy": accuracy, "ms": milliseconds, "learning_s": seconds, "adapted": outcomes.count("adapted")}


def run_stock(name, train, test):
    base, _, size = name.partition("@")
    model = get_continual_model(AutoModel.from_pretrained(base), SimpleCILConfig(image_size=int(size)))

    @torch.no_grad()
    def features(images):
        return torch.cat([model.method.backbone.image(batch) for batch in model.preprocess(images).split(16)]).double()

    (known, _), (asked, milliseconds) = timed(features, train), timed(features, test)
    analysis = LinearDiscriminantAnalysis("lsqr", shrinkage="auto").fit(known, labels_of(train))
    return {"accuracy": analysis.score(asked, labels_of(test)), "ms": milliseconds}


def run(options):
    kind = "stock" if options.name not in PRESETS else "bound" if options.joint else "preset"
    for data in options.data:
        splits = halved(data)
        if kind == "stock":
            result = run_stock(options.name, *splits)
        else:
            folder = options.save and options.save / f"{options.name}-{data.name}"
            result = run_preset(options.name, 1 if options.joint else TASKS, *splits, folder)
        line = json.dumps({"kind": kind, "name": options.name, "data": data.name, **result})
        with options.results.open("a") as file:
            print(line, file=file)
        print(line)


def draw(options):
    rows = [json.loads(line) for line in options.results.read_text().splitlines()]
    costs = {row["name"]: median(one["ms"] for one in rows if one["name"] == row["name"]) for row in rows}
    data_sets = list(dict.fromkeys(row["data"] for row in rows))
    figure = Figure(figsize=(2.6 * len(data_sets), 3.4), layout="constrained")
    handles = {}
    for axes, data in zip(figure.subplots(1, len(data_sets), squeeze=False)[0], data_sets, strict=True):
        for row in (row for row in rows if row["data"] == data):
            point = (costs[row["name"]], 100 * row["accuracy"])
            handles[row["kind"]] = axes.scatter(*point, **STYLES[row["kind"]])
            if row["kind"] == "preset":
                offset, side = (-9, "right") if row["name"] == "balanced" else (9, "left")  # clear of its neighbours
                axes.annotate(row["name"], point, (offset, 0), textcoords="offset points", ha=side, va="center", size=8)
        axes.set(title=data.removesuffix("-small"), xscale="log", xlim=(25, 900), ylim=(None, 100))
        axes.set_xticks([50, 100, 200, 500], ["50", "100", "200", "500"])
        axes.set_xlabel("CPU ms to predict an image")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Accuracy (%)", size=10)
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(options.picture, metadata={"Date": None} if options.picture.suffix == ".svg" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    running, drawing = commands.add_parser("run"), commands.add_parser("draw")
    for command, function in [(running, run), (drawing, draw)]:
        command.add_argument("results", type=Path)
        command.set_defaults(function=function)
    running.add_argument("name", help="a preset, or BASE@PIXELS")
    running.add_argument("data", type=Path, nargs="+", help="folders with train.parquet and test.parquet")
    running.add_argument("--joint", action="store_true", help="teach the preset all classes as one task")
    running.add_argument("--save", type=Path, help="keep each model in a folder under this one")
    drawing.add_argument("picture", type=Path)
    options = parser.parse_args()
    options.function(options)


if __name__ == "__main__":
    main()
