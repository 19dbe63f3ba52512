"""Class statistics, the classifiers made from them, and the metrics."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets import concatenate_datasets
from sklearn import linear_model
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

from continual_prompts.classifiers import scales
from continual_prompts.classifiers.base import TaskFeatures
from continual_prompts.classifiers.class_sums import ClassSums
from continual_prompts.classifiers.ridge import Ridge, RidgeClassifier
from continual_prompts.storage.state_files import upgraded_evidence
from continual_prompts.utils import metrics

from .. import tiny

CLASSIFIERS = ["gaussian", "statistics"]


def blobs(counts, size=12, noise=1.0, seed=0):
    centres = torch.randn(len(counts), size, generator=torch.Generator().manual_seed(99))
    labels = torch.repeat_interleave(torch.tensor(counts))
    return centres[labels] + noise * torch.randn(
        len(labels), size, generator=torch.Generator().manual_seed(seed)
    ), labels


def statistics_of(features, labels, classes=None):
    statistics = ClassSums.restore({}, classes or int(labels.max()) + 1, features.shape[1])
    statistics.add(features, labels)
    return statistics


@pytest.mark.parametrize("seed", range(5))
def test_any_split_into_saved_tasks_gives_the_joint_ridge(seed):
    features, labels = blobs([1, 30, 4, 9, 2], seed=seed)
    rng, saved, classes = np.random.default_rng(seed), {}, 0
    order = torch.from_numpy(rng.permutation(46))
    for start, stop in pairwise([0, *sorted(rng.choice(range(1, 46), 4, replace=False)), 46]):
        rows = order[start:stop]
        classes = max(classes, int(labels[rows].max()) + 1)
        statistics = ClassSums.restore(saved, classes, 12)
        statistics.add(features[rows], labels[rows])
        saved = statistics.tensors()
    joint = linear_model.Ridge(alpha=3, fit_intercept=False).fit(features.double(), F.one_hot(labels))
    assert_close(Ridge(statistics, 3, uniform_priors=False).weights, torch.from_numpy(joint.coef_).float())
    assert statistics.variance == pytest.approx(features.var(dim=0, correction=0).sum().item())


def test_held_out_scores_equal_fitting_without_the_image():
    features, labels = blobs([3, 8, 5])
    scores = Ridge(statistics_of(features, labels), 2, uniform_priors=False).held_out_scores(features, labels)
    for row, others in enumerate(~torch.eye(16, dtype=torch.bool)):
        without = Ridge(statistics_of(features[others], labels[others]), 2, uniform_priors=False)
        assert_close(scores[row], without.weights @ features[row])


def test_uniform_priors_rescue_rare_classes():
    statistics, (features, labels) = statistics_of(*blobs([500, 5] * 4, 32)), blobs([50] * 8, 32, seed=1)
    uniform, empirical = (
        ((features @ Ridge(statistics, 10, uniform_priors=flag).weights.T).argmax(dim=1) == labels).float().mean()
        for flag in (True, False)
    )
    assert uniform > 0.9 and empirical < uniform - 0.15


def test_thousands_of_classes_of_one_image():
    features, labels = blobs([1] * 3000, 64, noise=0.1)
    weights = Ridge(statistics_of(F.normalize(features), labels), 0.3, uniform_priors=True).weights
    assert ((blobs([1] * 3000, 64, 0.1, seed=1)[0] @ weights.T).argmax(dim=1) == labels).float().mean() > 0.99


def fitted_scale(scores, labels):
    task = TaskFeatures(*blobs([1] * scores.shape[1]), torch.arange(scores.shape[1]))
    ridge, _ = RidgeClassifier(torch.empty(12, 0), uniform_priors=True).learn(task, held_out=labels[:0])
    return float(scales.fitted_scales(scales.evidence_of(ridge, scores, labels), ridge).mean())


def test_held_out_calibration_holds_on_new_images():
    (features, labels), (new_features, new_labels) = (blobs([count] * 20, 24, 2, seed=count) for count in (50, 200))
    ridge = Ridge(statistics_of(features, labels), 10, uniform_priors=True)
    scale = fitted_scale(ridge.held_out_scores(features, labels), labels)
    scores, answers = (scale * new_features @ ridge.weights.T).softmax(dim=1).max(dim=1)
    assert 0.4 < (answers == new_labels).float().mean() < 0.9
    assert metrics.calibration_error(scores, answers == new_labels) < 0.05


@pytest.mark.parametrize(("wrong", "mean_score"), [(0, 0.98), (5, 0.95), (10, 0.9)])
def test_the_mean_score_is_the_accuracy_up_to_a_cap(wrong, mean_score):
    scores, labels = torch.tensor([[0.5, 0.0]]).expand(100, 2), (torch.arange(100) < wrong).long()
    scale = fitted_scale(scores, labels)
    assert torch.tensor(0.5 * scale).sigmoid().item() == pytest.approx(mean_score, abs=0.001)


@pytest.mark.parametrize("version", [1, 2])
def test_evidence_of_an_older_format_still_sets_the_scales(version):
    ridge, _ = RidgeClassifier(torch.empty(12, 0), True).learn(
        TaskFeatures(*blobs([1, 1]), torch.arange(2)), torch.arange(0)
    )
    confidence = 50 * (0.5 * torch.logspace(0, 2.5, 128)).sigmoid()  # of 50 images a class, each with a lead of 0.5
    by_class = torch.cat([torch.tensor([50, 50, 45, 1]), confidence]).repeat(2, 1)
    old = by_class if version == 2 else torch.cat([torch.tensor([100, 90]), 2 * confidence])
    fitted = scales.fitted_scales(upgraded_evidence(ridge, old.double()), ridge)
    assert_close((0.5 * fitted).sigmoid(), torch.full((2,), 0.9), atol=0.001, rtol=0)


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("method", ["rainbow", "protps", "simplecil"])
@pytest.mark.parametrize(
    "tasks",
    [
        [{"ant": 1}, {"bee": 1}, {"cat": 1}],
        [{"ant": 6}, {"bee": 6, "cat": 6}, {"dog": 6}],
        [{"ant": 1, "bee": 1}, {"cat": 1, "dog": 1}],
        [{"ant": 200, "bee": 1}, {"cat": 2, "dog": 60}],
    ],
    ids=["one image", "one class", "one image a class", "unequal"],
)
def test_tasks_of_odd_sizes_are_learned(method, classifier, tasks):
    model = tiny.first_task_model(method, classifier=classifier)
    trainer = tiny.trainer_for(model, epochs=None, steps=3)
    for task in tasks:
        trainer.train_task(concatenate_datasets([tiny.dataset([name], count) for name, count in task.items()]))
        assert tiny.probe(model).isfinite().all()
    assert min(trainer.evaluate(tiny.dataset(model.class_names, seed=1)).per_class.values()) > 0.6


def test_tasks_add_up_to_joint_learning_and_keep_no_features():
    split, joint = (tiny.make_model("simplecil", classifier="statistics") for _ in range(2))
    parts = [tiny.dataset(["ant", "bee"], 7), tiny.dataset(["bee", "cat"], 11, seed=2)]
    for part in parts:
        tiny.trainer_for(split).train_task(part)
    tiny.trainer_for(joint).train_task(concatenate_datasets(parts))
    assert_close(*(model.state.classifier.main.weights for model in (split, joint)), atol=1e-4, rtol=0)
    sizes = {size for tensor in tiny.saved_tensors(split) if tensor.is_floating_point() for size in tensor.shape}
    assert sizes.isdisjoint({7, 11, 14, 22, 36})


def test_a_threshold_withholds_labels_from_unknown_classes():
    model = tiny.teach(tiny.first_task_model(), tiny.TASKS)

    def labelled(names):
        answers = model.predict(tiny.dataset(names, seed=1)[:]["image"], threshold=0.9)
        return np.mean([top[0]["label"] is not None for top in answers])

    assert labelled(model.class_names) > 0.85 and labelled(list("pqrstuvw")) < 0.2


def test_only_unsure_images_get_a_second_pass():
    model, passes = tiny.teach(tiny.first_task_model(second_pass_threshold=0)), []
    first = tiny.probe(model)
    unsure = first.softmax(dim=1).amax(dim=1) < 0.9
    model.config.second_pass_threshold = 0.9
    for encoder in (model.method.backbone.plain_image, model.method.backbone.image):
        encoder.register_forward_hook(lambda encoder, inputs, features: passes.append(len(features)))
    assert torch.equal((tiny.probe(model) != first).any(dim=1), unsure)
    assert passes == [14, unsure.sum()] and 0 < unsure.sum() < 14


@pytest.mark.parametrize("classifier", CLASSIFIERS)
@pytest.mark.parametrize("spoiled", ["prompted", "plain"])
def test_the_second_task_picks_the_better_query(spoiled, classifier, monkeypatch):
    model = tiny.first_task_model(classifier=classifier)
    encode = type(model.method).encode

    def encode_with_noise(method, pixels, tasks):
        features = encode(method, pixels, tasks)
        return features + 3 * torch.randn_like(features) * ((tasks is None) == (spoiled == "plain"))

    monkeypatch.setattr(type(model.method), "encode", encode_with_noise)
    assert (tiny.teach(model).state.classifier.query_task is not None) == (spoiled == "plain")


def features_of(model, images):
    return model.method.backbone.image(model.preprocess(images))


def test_simplecil_is_the_nearest_class_mean():
    model = tiny.teach(tiny.make_model("simplecil"), [["ant", "bee"]])
    tiny.trainer_for(model).train_task(tiny.dataset(["bee"], 2, seed=3))
    groups = [tiny.pictures("ant"), tiny.pictures("bee") + tiny.pictures("bee", 2, seed=3)]
    means = torch.stack([features_of(model, group).mean(dim=0) for group in groups])
    expected = F.cosine_similarity(features_of(model, tiny.probe_images())[:, None], means, dim=-1)
    assert_close(tiny.probe(model), 16 * expected)


def test_ranpac_is_ridge_on_a_random_projection():
    model = tiny.teach(tiny.make_model("ranpac"))
    projection, penalty = model.method.shared["projection"].double(), model.method.task_tensors[-1]["penalty"].item()
    known, asked = (
        (features_of(model, images).double() @ projection).relu()
        for images in (tiny.dataset(model.class_names)[:]["image"], tiny.probe_images())
    )
    joint = linear_model.Ridge(alpha=penalty, fit_intercept=False).fit(known, np.eye(5).repeat(6, axis=0))
    assert_close(tiny.probe(model), 12 * torch.from_numpy(joint.predict(asked)).float(), atol=1e-2, rtol=0)


def test_metrics():
    assert metrics.forgetting([[0.8], [0.9, 0.7], [0.6, 0.8, 0.5]]) == pytest.approx((0.3 - 0.1) / 2)
    assert metrics.forgetting([[0.8]]) == 0
    scores, right = torch.tensor([0.9, 0.9, 0.5, 1.0]), torch.tensor([True, False, True, True])
    assert metrics.calibration_error(scores, right) == pytest.approx((0.8 + 0.5) / 4)
    known, unknown = torch.randint(2, 9, (50,)).float(), torch.randint(6, (30,)).float()
    expected = roc_auc_score([1] * 50 + [0] * 30, torch.cat([known, unknown]))
    assert metrics.auroc(known, unknown) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("classifier", "first_images", "prompted"),
    [("statistics", 6, False), ("statistics", 40, True), ("gaussian", 6, True)],
)
def test_a_second_task_too_small_to_tell_goes_by_the_first_tasks_size(classifier, first_images, prompted):
    trainer = tiny.trainer_for(tiny.first_task_model(classifier=classifier), epochs=1)
    trainer.train_task(tiny.dataset(tiny.TASKS[0], first_images))
    trainer.train_task(tiny.dataset(tiny.TASKS[1], 1))
    assert (trainer.model.state.classifier.query_task is not None) == prompted


@pytest.mark.parametrize("images", [1, 15])
def test_ranpac_keeps_its_classes_after_a_small_task(images):
    trainer = tiny.trainer_for(tiny.teach(tiny.make_model("ranpac"), tiny.TASKS))
    trainer.train_task(tiny.dataset(list("pqrstuv"), images))
    *earlier, newest = trainer.evaluate(tiny.dataset(trainer.model.class_names, seed=1)).per_task.values()
    assert earlier == [1, 1, 1] and newest > 0.5  # RanPAC favours the classes with more images
