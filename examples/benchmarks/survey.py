"""What a survey finds among the test images of all classes, with a model that knows half of them.

python examples/benchmarks/presets.py run results.jsonl fast cars-small --save models
python examples/benchmarks/survey.py cars-small --model models/fast-cars-small
python examples/benchmarks/survey.py --scale 100000
"""

import argparse
import copy
import json
import resource
import time

import numpy as np
import torch
import torch.nn.functional as F
from accuracy import labels_of, read_splits, shuffled, where
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from transformers import AutoModel

from continual_prompts import AutoContinualModel, ContinualTrainer, RanPACConfig, get_continual_model
from continual_prompts.classifiers.base import TaskFeatures
from continual_prompts.classifiers.gaussian import Gaussians
from continual_prompts.classifiers.moments import Moments
from continual_prompts.survey.findings import findings
from continual_prompts.survey.heap import Heap
from continual_prompts.utils.metrics import auroc, sureness

NONE = torch.empty(0, dtype=torch.long)


def matched(groups, labels):
    """The accuracy under the best one-to-one matching. An image in the group -1 is wrong."""
    counts = np.zeros((groups.max() + 2, labels.max() + 1))
    np.add.at(counts, (groups, labels), 1)
    return counts[linear_sum_assignment(counts[:-1], maximize=True)].sum() / len(labels)


def remembering(model):
    """A copy that encodes each image once, however often it is asked."""
    model = copy.deepcopy(model)
    queries, kept = model.predictor.queries, {}

    def remembered(pixel_values):
        keys = [hash(image.numpy().tobytes()) for image in pixel_values]
        if not kept.keys() >= set(keys):
            kept.update(zip(keys, queries(pixel_values), strict=True))
        return torch.stack([kept[key] for key in keys])

    model.predictor.queries = remembered
    return model


@torch.no_grad()
def over(model, dataset, function):
    return torch.cat([function(model.preprocess(batch["image"])) for batch in dataset.iter(16)])


def sureness_of(model, dataset):
    def of_batch(pixel_values):
        logits, distances, _ = model.predictor.answer(pixel_values)
        return sureness(logits.softmax(dim=1).amax(dim=1), distances)

    return over(model, dataset, of_batch)


def groups_against_k_means(model, test, is_new):
    labels = labels_of(test)[is_new]
    survey = model.survey(test)
    groups = np.full(len(test), -1)
    for number, group in enumerate(survey.groups):
        groups[group] = number
    stock = over(model, where(test, is_new), model.method.backbone.plain_image)
    runs = (KMeans(len(set(labels)), n_init=10, random_state=seed).fit_predict(stock) for seed in range(3))
    names = np.array(test.features["label"].names)[labels_of(test)]
    return {
        "matched": matched(groups[is_new], labels),
        "k_means": np.mean([matched(run, labels) for run in runs]),
        "groups": len(survey.groups),
        "new_classes": len(set(labels)),
        "known_in_groups": np.mean(groups[~is_new] >= 0),
        "grouped_if_all_known": sum(map(len, model.survey(where(test, ~is_new)).groups)) / (~is_new).sum(),
        "sure": len(survey.known),
        "sure_and_right": np.mean([names[position] == name for position, name in survey.known.items()]),
        "drifted": len(survey.drifted),
    }


def picks_against_chance(model, test):
    """Three labels for each class of the data, counted as `add_examples` would. The other images are the test."""
    names = test.features["label"].names
    ids = {name: place for place, name in enumerate(dict.fromkeys([*model.class_names, *names]))}
    labels = torch.tensor([ids[names[label]] for label in labels_of(test)])
    features = over(model, test, model.predictor.queries)

    def accuracy(picks):
        picks = torch.tensor(picks)
        taught = TaskFeatures(features[picks], labels[picks], torch.arange(len(ids)))
        scores, _ = model.state.classifier.main.learn(taught, NONE)[0].judge(features)
        is_asked = torch.ones(len(test), dtype=torch.bool).index_fill(0, picks, False)
        return float((scores.argmax(dim=1) == labels)[is_asked].double().mean())

    budget = 3 * len(names)
    draws = (np.random.default_rng(seed).choice(len(test), budget, replace=False) for seed in range(5))
    return {"picked": accuracy(model.survey(test, budget).to_label), "random": np.mean([*map(accuracy, draws)])}


def measure(options):
    train, test = (shuffled(part, seed=0) for part in read_splits(options.data))
    model = remembering(AutoContinualModel.from_pretrained(options.model))
    base = AutoModel.from_pretrained(model.method.backbone.name)
    is_new = labels_of(test) >= len(model.class_names)
    result = groups_against_k_means(model, test, is_new) | picks_against_chance(model, test)
    rivals = {"auroc": model}
    if options.ranpac:
        rivals["ranpac_auroc"] = get_continual_model(
            base, RanPACConfig(image_size=model.config.image_size, lora_rank=8)
        )
        tasks = labels_of(train) * 10 // len(model.class_names)
        for rows in (tasks == 0, (tasks > 0) & (tasks < 10)):  # after its first task, their order makes no difference
            ContinualTrainer(rivals["ranpac_auroc"]).train_task(where(train, rows))
    for name, one in rivals.items():
        scores = sureness_of(one, test)
        result[name] = auroc(scores[~is_new], scores[is_new])
    return result


def measure_scale(images):
    """All that follows the forward passes, on made-up features of 400 classes, of which 200 are known."""
    torch.manual_seed(0)
    centres = 0.5 * torch.randn(400, 1536)

    def drawn(labels):
        return F.normalize(centres[labels] + torch.randn(len(labels), 1536))

    taught = torch.arange(200).repeat(20)
    gaussians = Gaussians.solve(Moments.of(drawn(taught), taught, 200))
    features = torch.empty(images, 1536, dtype=torch.float16)
    answers = torch.empty(images, dtype=torch.long)
    started = time.process_time()
    for rows in torch.arange(images).split(1000):
        queries = drawn(rows % 400)
        features[rows] = ((queries - gaussians.centre) @ gaussians.whitening).half()
        answers[rows] = gaussians.judge(queries)[0].argmax(dim=1).where(rows % 400 < 200, -1)
    hashes = np.random.default_rng(0).integers(256, size=(images, 32), dtype="u1")
    heap = Heap(torch.arange(images), features, answers, hashes, np.zeros(images))
    survey = findings(heap, gaussians, [*map(str, range(200))], range(images), budget=600)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"seconds": time.process_time() - started, "megabytes": megabytes, "groups": len(survey.groups)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", help="a folder with train.parquet and test.parquet")
    parser.add_argument("--model", help="from presets.py")
    parser.add_argument("--ranpac", action="store_true", help="also teach RanPAC the same tasks, for its AUROC")
    parser.add_argument("--scale", type=int, metavar="IMAGES", help="measure the time and memory instead")
    options = parser.parse_args()
    result = measure_scale(options.scale) if options.scale else measure(options)
    print(json.dumps({name: round(float(value), 3) for name, value in result.items()}))
