"""Learn a data set in tasks of consecutive labels, and print one line of JSON for each seed.

The defaults are the reference run: python examples/benchmarks/accuracy.py path/to/cifar100-small
"""

import argparse
import json
import random
import time
import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from datasets import ClassLabel, Dataset
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from transformers import AutoModel

from continual_prompts import ContinualTrainer, SimpleCILConfig, TrainingConfig, get_continual_model
from continual_prompts.methods.registry import method_named
from continual_prompts.utils.metrics import auroc, calibration_error, forgetting, sureness


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train.parquet and test.parquet, or 'digits'")
    parser.add_argument("settings", nargs="*", help="of the method or the training, such as epochs=4 classifier=paper")
    parser.add_argument(
        "--method", default="rainbow", help="a method's name, or 'lda' for scikit-learn on stock features"
    )
    parser.add_argument("--base", default="facebook/dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--classes-per-task", type=int, default=10)
    parser.add_argument("--tasks", type=int, help="in place of that: so many, as equal as can be")
    parser.add_argument("--classes", type=int, default=100, help="use the first so many")
    parser.add_argument("--images-per-class", type=int, default=10**9, help="train on the first so many")
    parser.add_argument("--domain", help="keep the rows with this value in the column 'domain'")
    parser.add_argument("--after", metavar="DATA", help="another such folder, which is learned first, as one task")
    parser.add_argument("--after-classes", type=int, default=100, help="use its last so many")
    parser.add_argument("--after-images", type=int, default=10**9, help="of each class")
    parser.add_argument("--shuffle", action="store_true", help="order the classes as a recipe's seed does")
    parser.add_argument("--validation", action="store_true", help="measure on a fifth of the training images")
    parser.add_argument("--final-only", action="store_true", help="skip the measurements between tasks")
    parser.add_argument("--save", metavar="DIR", help="keep each seed's model in a folder under this one")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    return parser.parse_intermixed_args()


def read_splits(folder):
    return [Dataset.from_parquet(str(Path(folder, f"{split}.parquet"))) for split in ("train", "test")]


def load_earlier_splits(options):
    splits = read_splits(options.after)
    first_label = labels_of(splits[0]).max() + 1 - options.after_classes
    train, test = (where(part, labels_of(part) >= first_label) for part in splits)
    return by_place(train, lambda place: place < options.after_images), test


def load_splits(options):
    if options.data == "digits":
        digits = load_digits()
        images = [Image.fromarray(levels) for levels in (digits.images * 255 / 16).astype(np.uint8)]
        everything = Dataset.from_dict({"image": images, "label": digits.target})
        everything = everything.cast_column("label", ClassLabel(10))
        train, test = (by_place(everything, keep) for keep in (lambda place: place < 40, lambda place: place >= 110))
    else:
        train, test = read_splits(options.data)
    if options.domain:
        train, test = (where(part, np.array(part["domain"]) == options.domain) for part in (train, test))
    if options.validation:
        train, test = by_place(train, lambda place: place % 5 != 4), by_place(train, lambda place: place % 5 == 4)
    return by_place(train, lambda place: place < options.images_per_class), test


def shuffled(dataset, seed):
    """With its classes numbered in another order."""
    names = dataset.features["label"].names
    order = list(range(len(names)))
    random.Random(seed).shuffle(order)
    renumbered = dataset.remove_columns("label").add_column("label", np.argsort(order)[labels_of(dataset)])
    return renumbered.cast_column("label", ClassLabel(names=[names[label] for label in order]))


def labels_of(dataset):
    return np.array(dataset["label"][:])


def tasks_of(options, dataset):
    """Each image's task."""
    labels = torch.from_numpy(labels_of(dataset))
    return labels * options.tasks // (labels.max() + 1) if options.tasks else labels // options.classes_per_task


def where(dataset, mask):
    return dataset.select(np.flatnonzero(mask))


def by_place(dataset, keep):
    """The rows whose place among their class's rows passes `keep`."""
    seen = Counter()
    places = []
    for label in labels_of(dataset):
        places.append(seen[label])
        seen[label] += 1
    return where(dataset, keep(np.array(places)))


@torch.no_grad()
def over_batches(model, dataset, function):
    return [function(model.preprocess(batch["image"]).to(model.device)) for batch in dataset.iter(16)]


def logits_of(model, dataset):
    answers = over_batches(model, dataset, model.predictor.answer)
    batches = [{"logits": logits, **partial} for logits, _, partial in answers]
    return {name: torch.cat([batch[name] for batch in batches]).cpu() for name in batches[0]}


def sureness_of(model, dataset):
    batches = over_batches(model, dataset, model.predictor.answer)
    return torch.cat([sureness(logits.softmax(dim=1).amax(dim=1), distances) for logits, distances, _ in batches])


def run_method(options, base, train, test, seed):
    settings = dict(map(parse_setting, options.settings))
    training = {name: settings.pop(name) for name in TrainingConfig.field_names() if name in settings}
    config = method_named(options.method).config_class(image_size=options.image_size, **settings)
    model = get_continual_model(base, config)
    trainer = ContinualTrainer(model, TrainingConfig(seed=seed, **training))
    result = {}
    if options.after:
        earlier_train, earlier_test = load_earlier_splits(options)
        trainer.train_task(earlier_train)
        result["earlier_at_first"] = trainer.evaluate(earlier_test).accuracy
    labels = torch.from_numpy(labels_of(test))
    tasks = tasks_of(options, test)
    labels = labels + len(model.class_names)
    matrix = []
    outcomes = Counter()
    seconds = 0.0
    count = int(tasks.max()) + 1
    for task in range(count):
        report = trainer.train_task(where(train, tasks_of(options, train) == task))
        outcomes[report.adaptation] += 1
        seconds += report.seconds
        if options.final_only and task < count - 1:
            continue
        seen = tasks <= task
        logits = logits_of(model, where(test, seen))
        scores, answers = logits["logits"].softmax(dim=1).max(dim=1)
        right = answers == labels[seen]
        matrix.append([right[tasks[seen] == earlier].double().mean().item() for earlier in range(task + 1)])
        if task + 1 == count // 2:  # halfway, the classes still to come stand in for unknown ones
            known, unknown = (sureness_of(model, where(test, rows)) for rows in (seen, ~seen))
            result["unknown_auroc"] = auroc(known, unknown)
    if options.save:
        model.save_pretrained(Path(options.save, f"seed-{seed}"))
    result |= {"accuracy": right.double().mean().item(), "calibration_error": calibration_error(scores, right)}
    result["log_loss"] = torch.nn.functional.cross_entropy(logits["logits"], labels[seen]).item()
    if not options.final_only:
        result["forgetting"] = forgetting(matrix)
    result["learning_seconds"] = round(seconds)
    if options.after:
        result["earlier_at_last"] = trainer.evaluate(earlier_test).accuracy
    if model.config.adapt_every_task:
        result["adaptation"] = outcomes
    elif model.state.classifier:
        result["query_task"] = model.state.classifier.query_task
        for threshold in (0.0, 1.0):  # never and always a second pass
            model.config.second_pass_threshold = threshold
            logits[f"threshold_{threshold:.0f}"] = logits_of(model, test)["logits"]
        first_scores = logits["threshold_0"].softmax(dim=1).amax(dim=1)
        result["second_pass_share"] = (first_scores < config.second_pass_threshold).double().mean().item()
    del logits["logits"]
    result |= {name: (part.argmax(dim=1) == labels).double().mean().item() for name, part in logits.items()}
    if options.method == "rainbow" and not model.config.adapt_every_task:  # a digit for each layer, from the lowest
        result["gates"] = ["".join(map(str, task["gates"][0].int().tolist())) for task in model.method.task_tensors]
    return result


def run_lda(options, base, train, test, seed):
    """scikit-learn's classifier with one shrunk covariance, and class means, on unprompted features."""
    model = get_continual_model(base, SimpleCILConfig(image_size=options.image_size))
    known, asked = (torch.cat(over_batches(model, part, model.method.backbone.image)) for part in (train, test))
    labels = labels_of(train)
    means = torch.stack([known[labels == label].mean(dim=0) for label in np.unique(labels)])
    uniform = np.full(len(means), 1 / len(means))
    analysis = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto", priors=uniform).fit(known.double(), labels)
    nearest = (asked @ torch.nn.functional.normalize(means).T).argmax(dim=1).numpy()
    return {"accuracy": analysis.score(asked, labels_of(test)), "class_means": np.mean(nearest == labels_of(test))}


def parse_setting(text):
    name, _, value = text.partition("=")
    try:
        return name, tomllib.loads(text)[name]
    except tomllib.TOMLDecodeError:
        return name, value  # text needs no quotes


def main():
    options = parse_arguments()
    base = AutoModel.from_pretrained(options.base)
    splits = load_splits(options)
    for seed in options.seeds:
        ordered = (shuffled(part, seed) if options.shuffle else part for part in splits)
        train, test = (where(part, labels_of(part) < options.classes) for part in ordered)
        started = time.perf_counter()
        result = (run_lda if options.method == "lda" else run_method)(options, base, train, test, seed)
        result = {name: round(value, 4) if isinstance(value, float) else value for name, value in result.items()}
        print(json.dumps({"seed": seed, **result, "seconds": round(time.perf_counter() - started)}), flush=True)


if __name__ == "__main__":
    main()
