"""Classes by name, by images and by both, and ProTPS as its paper has it, on a vision-language model.

python examples/benchmarks/names.py path/to/grocery-small --cache features.safetensors
"""

import argparse
import hashlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from accuracy import labels_of, read_splits, shuffled, where
from transformers import AutoModel

from continual_prompts import (
    ContinualTrainer,
    ProTPSConfig,
    SimpleCILConfig,
    TrainingConfig,
    ZeroShotCLIPConfig,
    get_continual_model,
)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a folder with train.parquet and test.parquet")
    parser.add_argument("--base", default="google/siglip-base-patch16-224")
    parser.add_argument("--cache", type=Path, help="a file that keeps this base's features from run to run")
    parser.add_argument("--classes", type=int, default=100, help="use the first so many")
    parser.add_argument("--shuffle", action="store_true", help="order the classes at random first")
    parser.add_argument("--images", type=int, nargs="*", default=[1, 4, 16], help="to learn of each class")
    parser.add_argument("--test-images", type=int, default=8, help="of each class")
    parser.add_argument("--validation", action="store_true", help="measure on further training images")
    parser.add_argument("--paper-tasks", type=int, help="run ProTPS with the paper's classifier, in so many tasks")
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[None], help="of that run")
    return parser.parse_args()


class Experiment:
    def __init__(self, options):
        self.base = AutoModel.from_pretrained(options.base)
        self.train, test = (shuffled(part, 0) if options.shuffle else part for part in read_splits(options.data))
        self.names = self.train.features["label"].names[: options.classes]
        start = max(options.images) if options.validation else 0
        self.test = self.sample(self.train if options.validation else test, start, start + options.test_images)
        is_cached = options.cache and options.cache.exists()
        self.features = safetensors.torch.load(options.cache.read_bytes()) if is_cached else {}

    def sample(self, dataset, start, stop):
        """The same random images of each class, in every run."""
        labels = labels_of(dataset)
        by_class = [np.flatnonzero(labels == label) for label in range(len(self.names))]
        permuted = [np.random.default_rng(label).permutation(rows) for label, rows in enumerate(by_class)]
        return dataset.select(np.concatenate([rows[start:stop] for rows in permuted]))

    def trainer(self, config, **training):
        """For a new model, whose frozen encoder looks up the images that any model has encoded before."""
        model = get_continual_model(self.base, config)
        encoder = model.method.backbone.image
        encode = encoder.forward

        def remembered(pixel_values):
            keys = [hashlib.sha256(pixels.cpu().numpy().tobytes()).hexdigest() for pixels in pixel_values]
            if any(key not in self.features for key in keys):
                self.features |= {key: row.cpu().clone() for key, row in zip(keys, encode(pixel_values), strict=True)}
            return torch.stack([self.features[key] for key in keys]).to(pixel_values.device)

        encoder.forward = remembered
        return ContinualTrainer(model, TrainingConfig(**training))

    def halves(self, trainer):
        """The mean accuracy of the even classes, and of the odd ones."""
        per_class = trainer.evaluate(self.test).per_class
        return [np.mean([per_class[name] for name in self.names[half::2]]) for half in (0, 1)]


def compare_names_and_images(experiment, counts):
    named = experiment.trainer(ProTPSConfig())
    named.model.add_classes(experiment.names)
    even, odd = experiment.halves(named)
    print(f"names alone: {named.evaluate(experiment.test).accuracy:.1%} (even classes {even:.1%}, odd {odd:.1%})")
    for count in counts:
        images = experiment.sample(experiment.train, 0, count)
        unnamed = experiment.trainer(SimpleCILConfig(classifier="gaussian"))
        accuracies = []
        for trainer in (unnamed, named):
            trainer.train_task(images)
            accuracies.append(trainer.evaluate(experiment.test).accuracy)
        named.model.undo_task()
        named.train_task(where(images, labels_of(images) % 2 == 0))
        even, odd = experiment.halves(named)
        named.model.undo_task()
        print(f"{count} a class: images alone {accuracies[0]:.1%}, with names {accuracies[1]:.1%}.", end=" ")
        print(f"With only the even classes taught: even {even:.1%}, odd {odd:.1%}", flush=True)


def run_papers_protps(experiment, count, tasks, learning_rates):
    images = experiment.sample(experiment.train, 0, count)
    trainers = {"zero-shot": experiment.trainer(ZeroShotCLIPConfig()), "means": experiment.trainer(SimpleCILConfig())}
    for rate in learning_rates:
        trainers[f"ProTPS at {rate}"] = experiment.trainer(ProTPSConfig(classifier="paper"), learning_rate=rate)
    for title, trainer in trainers.items():
        parts = (where(images, labels_of(images) % tasks == task) for task in range(tasks))
        seconds = sum(trainer.train_task(part).seconds for part in parts)
        report = trainer.evaluate(experiment.test)
        accuracies = {"all": report.accuracy, **report.per_classifier}
        print(title, *(f"{name} {value:.1%}" for name, value in accuracies.items()), f"{seconds:.0f} s", flush=True)


def main():
    options = parse_arguments()
    experiment = Experiment(options)
    if options.paper_tasks:
        run_papers_protps(experiment, max(options.images), options.paper_tasks, options.learning_rates)
    else:
        compare_names_and_images(experiment, options.images)
    if options.cache:
        safetensors.torch.save_file(experiment.features, options.cache)


if __name__ == "__main__":
    main()
