"""Scores stay honest through corrections, retirements and repeats."""

import copy
import json
from functools import cache

import numpy as np
import pytest
import torch
from datasets import Dataset, concatenate_datasets
from PIL import Image
from torch.testing import assert_close

from continual_prompts import AutoContinualModel, ContinualModel
from continual_prompts.classifiers.base import TaskFeatures
from continual_prompts.classifiers.gaussian import GaussianClassifier
from continual_prompts.classifiers.ridge import RidgeClassifier, random_signs
from continual_prompts.classifiers.scaled import ScaledClassifier
from continual_prompts.cli import main

from .. import tiny
from ..tiny import TASKS, dataset, files_in, probe, teach, trainer_for

NAMES = [f"class {index}" for index in range(10)]
VARIANTS = tiny.variants()
CALIBRATED = ["rainbow", "rainbow-statistics", "simplecil-gaussian", "simplecil-statistics"]
COUNTING = [*CALIBRATED, "protps", "simplecil", "ranpac"]


def new_model(variant):
    method, settings = VARIANTS[variant]
    return tiny.make_model(method, **settings)


def hard_images(names, count, seed, variant=None, mix=None):
    """Each is mixed with another pattern, so that by default about a quarter are misclassified."""
    mix = mix or (0.48 if variant == "rainbow" else 0.36)  # patch features see through more
    images = [
        Image.blend(image, tiny.pictures(f"{seed} {name} {place}", 1)[0], mix)
        for name in names
        for place, image in enumerate(tiny.pictures(name, count, seed))
    ]
    return Dataset.from_dict({"image": images, "label": np.repeat(names, count).tolist()})


@cache
def held_out(variant):
    return hard_images(NAMES, 60, 1, variant)[:]


@cache
def first_model(variant):
    trainer = trainer_for(new_model(variant), epochs=1)
    trainer.train_task(hard_images(NAMES, 20, 0, variant))
    return trainer.model


def assert_honest(model, variant):
    data = held_out(variant)
    answers = [best for (best,) in model.predict(data["image"], batch_size=200)]
    accuracy = np.mean([best["label"] == label for best, label in zip(answers, data["label"], strict=True)])
    assert 0.5 < accuracy < 0.9
    assert np.mean([best["score"] for best in answers]) == pytest.approx(accuracy, abs=0.07)  # 200 images set the scale


@pytest.mark.parametrize("variant", CALIBRATED)
@pytest.mark.parametrize("at_once", [1, 12])
def test_corrections_are_no_sample_of_the_accuracy(variant, at_once):
    model, seen = copy.deepcopy(first_model(variant)), hard_images(NAMES, 12, 2, variant).shuffle(seed=0)
    answers = [best["label"] for (best,) in model.predict(seen[:]["image"])]
    wrong = np.flatnonzero(np.array(answers) != seen[:]["label"])[:12]
    for rows in wrong.reshape(12 // at_once, at_once):
        trainer_for(model, epochs=1).train_task(seen.select(rows))
    assert_honest(model, variant)


@pytest.mark.parametrize("variant", CALIBRATED)
@pytest.mark.parametrize("came", ["later", "with the others"])
def test_a_retired_look_alike_takes_its_errors_with_it(variant, came):
    data = hard_images(NAMES, 40, 3, variant).remove_columns("label").add_column("label", ["other"] * 400)
    model = copy.deepcopy(first_model(variant)) if came == "later" else new_model(variant)
    data = data if came == "later" else concatenate_datasets([hard_images(NAMES, 20, 0, variant), data])
    trainer_for(model, epochs=1).train_task(data)
    model.retire_class("other")
    assert_honest(model, variant)


def domain(first_id, classes, spread, count, seed):
    """Features of classes that lie within `spread` of their own centre. The smaller that is, the harder they are."""
    shape = torch.Generator().manual_seed(first_id)
    means = 3 * torch.randn(32, generator=shape) + spread * torch.randn(classes, 32, generator=shape)
    labels = torch.arange(classes).repeat(count)
    noise = torch.randn(len(labels), 32, generator=torch.Generator().manual_seed(seed))
    return TaskFeatures(means[labels] + noise, first_id + labels, first_id + torch.arange(classes))


@pytest.mark.parametrize("kind", ["gaussian", "ridge"])
@pytest.mark.parametrize(
    "domains",
    [[(0, 20, 0.3), (20, 5, 0.8)], [(0, 20, 0.8), (20, 10, 0.3)], [(0, 20, 2), (20, 20, 0.35)]],
    ids=["hard", "easy", "crowded"],
)
def test_easy_and_hard_classes_each_get_honest_scores_and_keep_their_answers(kind, domains):
    first = GaussianClassifier(True) if kind == "gaussian" else RidgeClassifier(random_signs(32, 64), True)
    classifier = ScaledClassifier((first,))
    for one in domains:
        classifier = classifier.learn(domain(*one, count=50, seed=100))
    accuracies = []
    for one in domains:
        asked = domain(*one, count=200, seed=101)
        scores, answers = classifier.judge(asked.features)[0].softmax(dim=1).max(dim=1)
        accuracies.append(float((answers == asked.labels).float().mean()))
        assert float(scores.mean()) == pytest.approx(accuracies[-1], abs=0.05)
        assert torch.equal(answers, classifier.main.judge(asked.features)[0].argmax(dim=1))
    assert max(accuracies) - min(accuracies) > 0.4


@pytest.mark.parametrize("variant", ["simplecil-gaussian", "simplecil-statistics"])
def test_a_large_hard_task_of_known_classes_is_a_sample(variant):
    trainer, asked = trainer_for(new_model(variant)), hard_images(NAMES, 30, seed=6, mix=0.55)
    trainer.train_task(hard_images(NAMES, 10, seed=0, mix=0.2))
    trainer.train_task(hard_images(NAMES, 60, seed=5, mix=0.55), same_classes=True)
    accuracy = trainer.evaluate(asked).accuracy
    scores = [best["score"] for (best,) in trainer.model.predict(asked[:]["image"])]
    assert accuracy < 0.5 and np.mean(scores) == pytest.approx(accuracy, abs=0.1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_task_of_known_images_is_empty_and_can_be_undone(variant, tmp_path):
    model = teach(new_model(variant), TASKS[:1], epochs=1)
    expected = copy.deepcopy(model)
    model.save_pretrained(tmp_path)
    model = ContinualModel.from_pretrained(tiny.make_base(tiny.kind_for(VARIANTS[variant][0])), tmp_path)
    report = trainer_for(model).train_task(dataset(TASKS[0]).shuffle(seed=0))
    assert (report.images, report.known_images, report.steps) == (0, 18, 0)
    assert model.task_names == ["task-1", "task-2"] and torch.equal(probe(model), probe(expected))
    model.save_pretrained(tmp_path)
    loaded = ContinualModel.from_pretrained(tiny.make_base(tiny.kind_for(VARIANTS[variant][0])), tmp_path)
    model.undo_task()
    assert model.bundle().contents == expected.bundle().contents
    assert torch.equal(*(probe(teach(one, TASKS[1:2], epochs=1)) for one in (loaded, expected)))


@pytest.mark.parametrize("variant", COUNTING)
def test_a_folder_that_has_grown_teaches_only_what_is_new(variant):
    grown = teach(new_model(variant), TASKS[:1], epochs=1)
    expected, new = copy.deepcopy(grown), dataset(["cat", "dog"], seed=2)
    report = trainer_for(grown).train_task(concatenate_datasets([dataset(TASKS[0]), new, new]))
    trainer_for(expected).train_task(new)
    assert (report.images, report.known_images, report.returning_classes) == (12, 30, ["cat"])
    assert_close(probe(grown), probe(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("variant", COUNTING)
def test_ones_own_loop_may_see_known_images_which_count_once(variant):
    model = teach(new_model(variant), TASKS[:1], epochs=1)
    data = tiny.task_for(model, TASKS[0])
    model.config.second_pass_threshold = 0  # which would use the new task's prompt
    before = probe(model)
    model.begin_task(data)
    if model.active_task.trains:
        assert model(model.preprocess(data[:3]["image"]), torch.arange(3)).loss.isfinite()
    model.end_task(data)
    assert model.state.tasks[-1].images == 0
    assert_close(probe(model), before, atol=1e-3, rtol=1e-3)
    assert model.state.classifier is None or model.state.classifier.main.counts().tolist() == [len(data) // 3] * 3


def test_an_image_is_known_under_its_label_of_today_until_it_is_retired_or_undone():
    model = teach(new_model("simplecil-gaussian"))

    def new_images(look, label):
        data = Dataset.from_dict({"image": tiny.pictures(look), "label": [label] * 6})
        return trainer_for(copy.deepcopy(model)).train_task(data).images

    model.rename_class("ant", "bee")
    model.retire_class("cat")
    assert [new_images(*pair) for pair in [("ant", "bee"), ("ant", "ant"), ("cat", "cat"), ("dog", "dog")]] == [
        0,
        6,
        6,
        0,
    ]
    model.undo_task()
    assert new_images("dog", "dog") == 6 and len(model.state.finished[0].known_images.get()["hashes"]) == 12


def test_learn_with_nothing_new_says_so_and_changes_nothing(tmp_path, base_folders, capsys):
    data = tiny.write_folder(tmp_path / "spring", TASKS[0])
    command = [
        "learn",
        str(tmp_path / "model"),
        str(data),
        "--base",
        base_folders["vit"],
        "--name=spring",
        "--epochs=1",
    ]
    assert main(command) == 0
    (data / "ant" / "0.png").rename(data / "ant" / "moved.png")
    saved, _ = files_in(tmp_path / "model"), capsys.readouterr()
    assert main(command) == 0 and "Nothing is new: all 18 images" in capsys.readouterr().out
    assert main([*command, "--format=json"]) == 0 and json.loads(capsys.readouterr().out)["known_images"] == 18
    assert files_in(tmp_path / "model") == saved
    tiny.write_folder(data, ["dog"])
    assert main([*command, "--name=autumn"]) == 0 and "from 6 images" in capsys.readouterr().out
    assert AutoContinualModel.from_pretrained(tmp_path / "model").task_names == ["spring", "autumn"]
