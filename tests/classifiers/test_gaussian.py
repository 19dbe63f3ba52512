"""The Gaussian classifier, against the textbook formulas."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from continual_prompts.classifiers import gaussian, whitening
from continual_prompts.classifiers.base import TaskFeatures
from continual_prompts.classifiers.gaussian import DIRECTIONS, GaussianClassifier
from continual_prompts.classifiers.moments import KEPT_DIRECTIONS

from .test_statistics import blobs

NONE = torch.empty(0, dtype=torch.long)


def taught(*tasks, uniform_priors=True, parts=()):
    classifier = GaussianClassifier(uniform_priors, parts)
    for features, labels in tasks:
        classifier, _ = classifier.learn(TaskFeatures(features, labels, labels.unique()), NONE)
    return classifier


def textbook_scores(features, labels, asked):
    """With a full covariance matrix for each class, and its inverse."""
    features, asked = (F.normalize(one).double().numpy() for one in (features, asked))
    groups = [features[labels.numpy() == label] for label in labels.unique().tolist()]
    means = np.array([group.mean(axis=0) for group in groups])
    scatters = [(group - mean).T @ (group - mean) for group, mean in zip(groups, means, strict=True)]
    size, freedom = features.shape[1], len(features) - len(groups)
    within = sum(scatters) / freedom
    variance = (np.trace(sum(scatters)) + means.var(axis=0).sum() / 2) / (freedom + 1) / size
    shrinkage = whitening.LEAST_SHRINKAGE + (1 - whitening.LEAST_SHRINKAGE) * size / (size + 2 * freedom)
    pooled = (1 - shrinkage) * within + shrinkage * variance * np.eye(size)
    kept = 1 - gaussian.MEAN_SHRINKAGE
    means = kept * means + (1 - kept) * means.mean(axis=0)

    def distances(points, mean, covariance):
        return np.einsum("ni,ij,nj->n", points - mean, np.linalg.inv(covariance), points - mean)

    root, columns = np.linalg.cholesky(pooled), []
    for group, mean, scatter in zip(groups, means, scatters, strict=True):
        values, vectors = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, scatter).T))
        main = root @ vectors[:, -DIRECTIONS:] * values[-DIRECTIONS:].clip(0) ** 0.5
        own = gaussian.OWN_COVARIANCE * main @ main.T / max(1, len(group) - 1)
        error_of_mean = kept**2 * np.trace(np.linalg.solve(pooled, within)) / len(group)
        columns.append(distances(asked, mean, pooled + own) - error_of_mean)
    squared = np.stack(columns, axis=1)
    spacing = np.mean([np.sort(distances(means, mean, pooled))[1] for mean in means])
    nearest = squared.min(axis=1, keepdims=True)
    return torch.from_numpy((nearest - squared) / spacing / (nearest / size).clip(1)).float()


def lags(classifier, asked):
    scores = classifier.judge(asked)[0]
    return scores - scores.amax(dim=1, keepdim=True)


@pytest.mark.parametrize("counts", [[1, 30, 4, 9, 2], [2, 3], [50, 50, 50]])
@pytest.mark.parametrize("size", [12, 40])
def test_scores_are_mahalanobis_distances(counts, size):
    features, labels = blobs(counts, size)
    asked = torch.cat([blobs(counts, size, noise, seed=1)[0] for noise in (0.5, 3)])
    assert_close(
        lags(taught((features, labels)), asked), textbook_scores(features, labels, asked), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("telling", range(3))
def test_the_part_of_a_feature_that_tells_the_classes_apart_counts_most(telling):
    """The other two are noise, with more dimensions than the images can measure."""
    torch.manual_seed(telling)

    def drawn(count, seed):
        signal, labels = blobs([count] * 12, 100, 1.8, seed=seed)
        parts = [signal if place == telling else torch.randn_like(signal) for place in range(3)]
        return F.normalize(torch.stack(parts, dim=1), dim=2).flatten(1), labels

    task, (asked, labels) = drawn(10, 0), drawn(100, 1)
    own = slice(100 * telling, 100 * telling + 100)
    weighted, level, alone = (
        (classifier.judge(features)[0].argmax(dim=1) == labels).double().mean()
        for classifier, features in [
            (taught(task, parts=(100, 100, 100)), asked),
            (taught(task), asked),
            (taught((task[0][:, own], task[1])), asked[:, own]),
        ]
    )
    assert weighted > (level + alone) / 2 and alone > level + 0.03


@pytest.mark.parametrize("seed", range(5))
def test_any_split_into_tasks_gives_the_joint_classifier(seed):
    """Exactly so while no class has more directions than are kept."""
    features, labels = blobs([1, 17, 4, 12, 2, 7], 24, seed=seed)
    rng = np.random.default_rng(seed)
    firsts = [labels.tolist().index(label) for label in range(6)]  # new classes take the next ids
    order = torch.tensor([*firsts, *rng.permutation([row for row in range(43) if row not in firsts])])
    cuts = pairwise([0, *sorted(rng.choice(range(1, 43), 4, replace=False)), 43])
    split = taught(*((features[order[start:stop]], labels[order[start:stop]]) for start, stop in cuts))
    assert_close(lags(split, features), textbook_scores(features, labels, features), atol=1e-3, rtol=1e-3)


def test_merged_classes_are_as_if_they_had_always_been_one():
    features, labels = blobs([4, 3, 5, 4], 16)
    merged = taught((features[:7], labels[:7]), (features[7:], labels[7:])).regrouped(torch.tensor([0, 1, 0, 1]))
    assert_close(lags(merged, features), textbook_scores(features, labels % 2, features), atol=1e-3, rtol=1e-3)


def test_retiring_all_of_a_tasks_classes_leaves_out_its_term():
    features, labels = blobs([6, 6, 30, 30, 5], 16)
    tasks = [(features[rows], labels[rows]) for rows in (slice(12), slice(12, 72), slice(72, None))]
    retired = taught(*tasks).regrouped(torch.tensor([0, 1, -1, 2, 3])).regrouped(torch.tensor([0, 1, -1, 2]))
    kept = (labels < 2) | (labels == 4)
    expected = textbook_scores(features[kept], labels[kept], features)
    assert_close(lags(retired, features), expected, atol=1e-3, rtol=1e-3)


def test_held_out_scores_never_saw_their_image():
    features, labels = blobs([3, 8, 5])
    rows = torch.tensor([0, 4, 5, 15])
    _, scores = GaussianClassifier(True).learn(TaskFeatures(features, labels, labels.unique()), rows)
    for row, own in zip(rows, scores, strict=True):
        others = torch.arange(16) != row
        assert_close(own, taught((features[others], labels[others])).judge(features[row, None])[0][0])


def test_rare_classes_keep_their_images_unless_priors_are_empirical():
    task, (features, labels) = blobs([300, 2] * 4, 64, 1.5), blobs([100] * 8, 64, 1.5, seed=1)
    rare = {}
    for uniform in (True, False):
        classifier = taught(task, uniform_priors=uniform)
        answers = classifier.logits(classifier.judge(features)[0], classifier.usual_scale).argmax(dim=1)
        rare[uniform] = (answers == labels)[labels % 2 == 1].float().mean()
    assert rare[True] > 0.8 and rare[False] < rare[True] - 0.15


def test_thousands_of_classes_of_one_image():
    classifier, (features, labels) = taught(blobs([1] * 3000, 64, 0.1)), blobs([1] * 3000, 64, 0.1, seed=1)
    assert torch.equal(classifier.judge(features)[0].argmax(dim=1), labels)


def test_identical_features_give_finite_and_equal_scores():
    classifier = taught((torch.ones(6, 8), torch.arange(6) % 2))
    assert_close(classifier.logits(classifier.judge(torch.randn(3, 8))[0], 12).exp(), torch.full((3, 2), 0.5))


@pytest.mark.parametrize(("images", "numbers"), [(4, 2 * 3 * 40), (100, 40 * 41 // 2)])
def test_a_task_keeps_the_smaller_form_of_its_scatter(images, numbers):
    moments = taught(blobs([images] * 2, 40)).terms[0].moments.get()
    assert (moments.scatter.numel(), len(moments.directions)) == (numbers, 2 * min(images - 1, KEPT_DIRECTIONS))


@pytest.mark.parametrize(
    ("mended", "spoiled", "trusted", "untrusted"),
    [(0, 0, True, False), (2, 1, True, True), (3, 6, True, False), (1, 12, False, False)],
)
def test_a_trusted_first_prompt_is_dropped_only_for_clearly_more_mistakes(mended, spoiled, trusted, untrusted):
    labels, rows = torch.zeros(50, dtype=torch.long), torch.arange(50)
    plain, prompted = (F.one_hot(wrong.long(), 2).float() for wrong in (rows < mended, rows >= 50 - spoiled))
    for is_trusted, expected in [(True, trusted), (False, untrusted)]:
        assert GaussianClassifier(True).prefers_prompt(plain, prompted, labels, is_trusted=is_trusted) == expected


def test_a_trial_among_many_classes_scores_the_near_ones_as_learning_would(monkeypatch):
    torch.manual_seed(0)
    labels = torch.arange(30).repeat(12)
    features = torch.randn(30, 16)[labels] + 0.5 * torch.randn(360, 16)
    earlier, later = ((features[rows], labels[rows]) for rows in (labels < 28, labels >= 28))
    asked = later[0] + 0.1 * torch.randn(24, 16)
    monkeypatch.setattr(gaussian, "RIVALS", 15)
    scores = taught(earlier).trial(TaskFeatures(*later, torch.tensor([28, 29])), asked)
    expected = taught(earlier, later).judge(asked)[0]
    assert_close(scores.topk(2).values, expected.topk(2).values, atol=1e-3, rtol=0)
    assert not torch.allclose(scores, expected, atol=1e-3)
