"""Every task adapts the features, and the earlier statistics follow them."""

import copy
import json
import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from continual_prompts import ContinualModel, export_onnx
from continual_prompts.backbones import backbone
from continual_prompts.classifiers.base import TaskFeatures
from continual_prompts.classifiers.gaussian import GaussianClassifier
from continual_prompts.classifiers.moments import DRIFT_PENALTY, Drift, Moments, pooled_scatter
from continual_prompts.cli import main
from continual_prompts.learning import every_task
from continual_prompts.learning.every_task import helps
from continual_prompts.learning.plan import TaskPlan
from continual_prompts.methods.base import Batch
from continual_prompts.methods.registry import METHODS

from .. import tiny
from ..serving.test_export import check as check_onnx
from ..tiny import TASKS, files_in, probe, trainer_for
from ..training.test_training import stop_at

IMAGES = 16  # of each class, so that every task is large enough


@pytest.fixture
def always_helps(monkeypatch):
    monkeypatch.setattr(every_task, "helps", lambda *features: True)


def adapting_model(**settings):
    return tiny.make_model(**settings)


def teach(model, tasks, count=IMAGES, **settings):
    trainer = trainer_for(model, **{"lora_learning_rate": 0.01, **settings})
    return [trainer.train_task(tiny.dataset(names, count)).adaptation for names in tasks]


@torch.no_grad()
def features(model, images=None):
    return model.predictor.queries(model.preprocess(images or tiny.probe_images()))


def clusters(seed, classes=4, count=30, size=12):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(classes).repeat_interleave(count)
    centres = torch.randn(classes, size, generator=generator)
    return F.normalize(centres[labels] + 0.3 * torch.randn(len(labels), size, generator=generator)), labels


def random_drift(size=12):
    return Drift(torch.eye(size) + 0.2 * torch.randn(size, size), 0.1 * torch.randn(size))


@pytest.mark.parametrize("count", [2, 30])  # fewer images than dimensions, and more
def test_the_drift_is_scikit_learns_ridge_regression_of_the_change(count):
    before, _ = clusters(0, count=count)
    after, _ = clusters(1, count=count)
    others, _ = clusters(2)
    expected = others + torch.from_numpy(Ridge(DRIFT_PENALTY).fit(before, after - before).predict(others))
    fitted = Drift.fit(3 * before, 5 * after)
    assert_close(others @ fitted.matrix + fitted.shift, expected.float(), atol=1e-4, rtol=0)


def test_the_later_parts_of_a_feature_only_shift():
    before, after, others = (torch.cat([clusters(seed)[0], clusters(seed + 5)[0]], dim=1) / 2**0.5 for seed in range(3))
    alone = Drift.fit(before[:, :12], after[:, :12])
    expected = [others[:, :12] @ alone.matrix + alone.shift / 2**0.5, (others + (after - before).mean(dim=0))[:, 12:]]
    fitted = Drift.fit(before, after, (12, 12))
    moved = fitted.turned(others) + fitted.shift
    assert_close(moved, torch.cat(expected, dim=1))
    assert_close(fitted.inverse().turned(moved) + fitted.inverse().shift, others, atol=1e-3, rtol=0)


@pytest.mark.parametrize("count", [2, 30])  # a scatter of factors, and a triangle
@pytest.mark.parametrize("seed", range(3))
def test_moved_moments_are_those_of_the_moved_features(count, seed):
    torch.manual_seed(seed)
    rows, labels = clusters(seed, count=count)
    first = random_drift()
    second = random_drift()
    moved = Moments.of(rows, labels, 4).reduced(torch.eye(12)).moved(first.then(second))
    expected = Moments.of((rows @ first.matrix + first.shift) @ second.matrix + second.shift, labels, 4)
    assert_close(moved.means, expected.means)
    assert_close(*(one.directions.T @ one.directions for one in (moved, expected)), atol=1e-4, rtol=0)
    assert_close(pooled_scatter([moved]), pooled_scatter([expected]), atol=1e-4, rtol=0)


def test_a_classifier_that_followed_rotations_equals_one_that_saw_only_the_last_features():
    torch.manual_seed(0)
    rows, labels = clusters(0, classes=6, count=8)
    turns = [torch.linalg.qr(torch.randn(12, 12)).Q for _ in range(3)]
    following = fresh = GaussianClassifier(uniform_priors=True)
    current = rows
    final = rows @ turns[0] @ turns[1] @ turns[2]
    for task, turn in enumerate(turns):
        current = current @ turn
        own = labels // 2 == task
        taught = TaskFeatures(current[own], labels[own], labels[own].unique(), Drift(turn, torch.zeros(12)))
        following, _ = following.learn(taught, labels[:0])
        fresh, _ = fresh.learn(taught._replace(features=final[own], drift=None), labels[:0])
    assert_close(following.judge(final)[0], fresh.judge(final)[0], atol=1e-3, rtol=0)


def held_out_among(labels):
    hashes = [random.Random(row).randbytes(32) for row in range(len(labels))]
    images = SimpleNamespace(
        class_names=labels.unique(), labels=labels.tolist(), checksums=range(len(labels)), perceptual_hashes=hashes
    )
    plan = SimpleNamespace(taught=images, images=len(labels), labels=labels, is_new=labels >= 0)
    return TaskPlan.is_held_out.func(plan)


@pytest.mark.parametrize("seed", range(0, 20, 3))
def test_held_out_images_leave_every_class_one_to_train_on(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = (20 * torch.rand(40 + 150 * seed, generator=generator) ** 3).long()
    held_out = held_out_among(labels)
    assert 8 <= held_out.sum() <= min(200, max(8, len(labels) / 7))
    assert labels[~held_out].unique().tolist() == labels.unique().tolist()


def test_cleaner_features_help_and_noisier_or_memorised_ones_do_not():
    torch.manual_seed(0)
    clean, labels = clusters(0)
    noisy = clean + 0.2 * torch.randn_like(clean)
    held_out = held_out_among(labels)
    memorised = torch.where(held_out.unsqueeze(1), clean + 0.5 * torch.randn_like(clean), clean)
    assert helps(noisy, clean, labels + 7, held_out)
    assert not helps(clean, noisy, labels, held_out)
    assert not helps(noisy, memorised, labels, held_out)
    assert not helps(clean, clean, labels, held_out)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 0}], ids=["both", "prompts-alone"])
def test_each_task_moves_the_features_and_old_means_follow(settings, always_helps):
    model = adapting_model(**settings)
    old_images = tiny.pictures("ant", IMAGES)
    assert teach(model, TASKS[:1]) == ["adapted"]
    start = F.normalize(features(model, old_images)).mean(dim=0)
    assert teach(model, [[*TASKS[1], *TASKS[2], "hen", "owl"]], learning_rate=0.05) == ["adapted"]
    end = F.normalize(features(model, old_images)).mean(dim=0)
    first, second = model.state.classifier.main.terms
    followed = first.moments.get().moved(second.drift.get()).means[0]
    assert (end - start).norm() > 1e-3
    assert (end - followed).norm() < 0.8 * (end - start).norm()


def test_the_weights_are_the_bases_plus_every_tasks_lora(always_helps):
    base = tiny.make_base("vit")
    model = tiny.make_model("simplecil", base, classifier="gaussian", lora_rank=2, adapt_every_task=True)
    teach(model, TASKS)
    stock = copy.deepcopy(base)
    for tensors in model.state.task_tensors:
        for index, layer in enumerate(stock.layers[1:], 1):  # the upper half, rounded up
            linears = [layer.attention.q_proj, layer.attention.v_proj, layer.mlp.fc1, layer.mlp.fc2]
            for role, linear in zip(["query", "value", "mlp_up", "mlp_down"], linears, strict=True):
                linear.weight.data += tensors[f"lora/layer_{index}/{role}/b"] @ tensors[f"lora/layer_{index}/{role}/a"]
    expected = stock(model.preprocess(tiny.probe_images())).last_hidden_state[:, 0]
    assert_close(features(model), expected, atol=1e-4, rtol=0)


def test_only_a_task_of_enlarged_images_adapts_the_lower_layers(always_helps):
    model = tiny.make_model("lora", image_size=64)
    enlarged = [(image, name) for name in TASKS[0] for image in tiny.pictures(name, IMAGES)]
    noise = np.random.default_rng(0).integers(40, size=(2, IMAGES, 64, 64, 3), dtype=np.uint8)
    sharp = [(image + 200 * place, name) for place, name in enumerate(TASKS[1]) for image in noise[place]]
    for data in (enlarged, sharp):
        trainer_for(model).train_task(data)
    assert ["lora/layer_0/query/a" in lora for lora in model.state.loras] == [True, False]
    assert model.evaluate(enlarged + sharp).accuracy == 1


@pytest.mark.parametrize(
    ("earlier", "classes", "share"), [([], 2, 1 / 4), ([], 9, 1), (["ant"], 8, 8 / 9), (range(18), 2, 1 / 10)]
)
def test_a_task_keeps_its_share_of_the_images_unless_it_has_few_classes(earlier, classes, share):
    model = adapting_model()
    teach(model, [[f"old {name}" for name in earlier]] if earlier else [], epochs=1)
    model.begin_task(tiny.dataset([f"new {number}" for number in range(classes)], IMAGES))
    assert model.active_task.kept == pytest.approx(share)


def test_the_prompt_leaves_the_lower_layers_alone(always_helps):
    model = adapting_model()
    model.begin_task(tiny.dataset(TASKS[0], IMAGES))
    has_gradient = []
    for layer in model.active_task.method.backbone.image.layers:
        layer.register_forward_hook(lambda module, inputs, output: has_gradient.append(output.requires_grad))
    model.active_task.learner(model.active_task.method.backbone, Batch(model.preprocess(tiny.probe_images()), None))
    assert has_gradient == [False, True, True]
    assert model.active_task.learner.open_layers() in [(1,), (2,), (1, 2)]


def test_the_prompt_moves_by_the_tasks_share_in_the_first_tasks_layers(always_helps):
    model = adapting_model()
    teach(model, TASKS[:1])
    data = tiny.dataset(TASKS[1], IMAGES)
    model.begin_task(data)
    assert model.active_task.learner.gate is None
    model.active_task.learner.base_prompt.data.normal_()
    evolved = model.active_task.eval().learner.evolved_prompt()
    model.end_task(data)
    first, second = model.state.task_tensors
    assert_close(second["prompt"], 0.75 * first["prompt"] + 0.25 * evolved)  # a task of 2 classes keeps a quarter
    assert torch.equal(second["gates"], first["gates"])


@pytest.mark.parametrize("method", ["rainbow", "l2p", "dualprompt-pgp"])
def test_a_dropped_change_leaves_no_trace_in_later_tasks(method, monkeypatch):
    ends = []
    for rate in (0.001, 0.5):
        verdicts = [True, False, True]
        monkeypatch.setattr(every_task, "helps", lambda *arguments, verdicts=verdicts: verdicts.pop(0))
        model = tiny.first_task_model(method, classifier="gaussian", lora_rank=2, adapt_every_task=True)
        teach(model, TASKS[:1], epochs=1)
        assert teach(model, TASKS[1:2], epochs=1, learning_rate=rate) == ["no gain"]
        teach(model, [["hen", "owl"]], epochs=1)
        ends.append(features(model))
    assert torch.equal(*ends)


def test_predicting_takes_one_pass_however_unsure(always_helps):
    model = adapting_model(second_pass_threshold=1)
    teach(model, TASKS)
    with model.method.backbone.recording_features() as passes:
        probe(model)
    assert [len(one) for one in passes] == [len(tiny.probe_images())]


@pytest.mark.parametrize(("names", "count"), [(["dog", "eel"], 15), (["dog"], 40), ([*map(str, range(40))], 1)])
def test_a_task_that_is_too_small_leaves_the_features(names, count, always_helps):
    model = adapting_model()
    teach(model, TASKS[:1])
    before = features(model)
    steps = model.state.steps_taken
    assert teach(model, [names], count) == ["too small"]
    assert model.state.steps_taken == steps  # nothing would have come of training
    assert torch.equal(features(model), before)
    assert model.class_names == [*TASKS[0], *names]


def test_a_task_that_harms_its_held_out_images_leaves_the_features():
    model = adapting_model()
    before = features(model)
    assert teach(model, TASKS[:1], lora_learning_rate=3.0) == ["no gain"]
    assert torch.equal(features(model), before)
    assert not model.state.loras
    assert trainer_for(model).evaluate(tiny.dataset(TASKS[0], seed=1)).accuracy == 1


def test_the_held_out_accuracy_is_that_of_a_model_which_learned_only_the_other_images(always_helps):
    model = tiny.make_model("lora")
    frozen = tiny.make_model("lora", lora_rank=0)
    data = [(image, random.Random(row).choice(TASKS[1])) for row, image in enumerate(tiny.pictures("dog", 120))]
    for one in (model, frozen):
        assert trainer_for(one).train_task(tiny.dataset(["dog"])).held_out is None
    plan = trainer_for(model).plan_task(data[6:])
    held_out = trainer_for(model).train_task(plan, same_classes=True).held_out
    trainer_for(frozen).train_task(plan.taught.where(~plan.is_held_out), same_classes=True)
    asked = plan.taught.where(plan.is_held_out)
    answers = frozen.predict([asked.image(row) for row in range(len(asked))])
    right = sum(best["label"] == label for (best,), label in zip(answers, asked.labels, strict=True))
    assert (held_out.images, held_out.without_adapting) == (len(asked), right / len(asked))
    assert max(held_out.accuracy, held_out.without_adapting) < 0.9  # the labels are random


def test_the_command_says_what_became_of_the_features(tmp_path, base_folders, capsys):
    model = str(tmp_path / "model")
    small = str(tiny.write_folder(tmp_path / "small", TASKS[0], 2))
    assert main(["learn", model, small, "--base", base_folders["vit"], "--epochs", "1"]) == 0
    assert "too small to adapt the features" in capsys.readouterr().out
    large = str(tiny.write_folder(tmp_path / "large", TASKS[1], IMAGES))
    assert main(["learn", model, large, "--format", "json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["adaptation"] == "adapted"
    assert report["held_out"] == {"accuracy": 1, "without_adapting": 1, "images": 8}


def test_saving_undoing_and_exporting(always_helps, tmp_path):
    model = adapting_model()
    teach(model, TASKS[:2])
    model.save_pretrained(tmp_path / "model")
    written = files_in(tmp_path / "model" / "tasks") | files_in(tmp_path / "model" / "statistics")
    before = probe(model)

    loaded = ContinualModel.from_pretrained(tiny.make_base("vit"), tmp_path / "model")
    teach(loaded, TASKS[2:])
    teach(model, TASKS[2:])
    assert torch.equal(probe(loaded), probe(model))
    loaded.save_pretrained(tmp_path / "model")
    now = files_in(tmp_path / "model" / "tasks") | files_in(tmp_path / "model" / "statistics")
    assert written.items() < now.items()
    export_onnx(loaded, tmp_path / "model.onnx")
    check_onnx(loaded, tmp_path / "model.onnx")

    loaded = ContinualModel.from_pretrained(tiny.make_base("vit"), tmp_path / "model")
    loaded.undo_task()
    assert torch.equal(probe(loaded), before)


def test_a_retired_tasks_drift_still_counts(always_helps):
    model = adapting_model()
    teach(model, TASKS)
    before = features(model)
    for name in TASKS[1]:
        model.retire_class(name)
    assert torch.equal(features(model), before)
    assert trainer_for(model).evaluate(tiny.dataset(model.class_names, seed=1)).accuracy == 1


def test_evaluation_does_not_reuse_features_that_have_moved(always_helps):
    model = adapting_model()
    trainer = trainer_for(model, lora_learning_rate=0.05)
    for names in TASKS:
        trainer.train_task(tiny.dataset(names, IMAGES))
        mixtures = [(image, "ant") for image in tiny.probe_images()]
        scores = [[error.score for error in one.evaluate(mixtures).errors] for one in (trainer, trainer_for(model))]
        assert scores[0] and scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_a_resumed_later_task_ends_like_an_uninterrupted_one(always_helps, tmp_path, monkeypatch):
    expected = adapting_model()
    teach(expected, TASKS[:1])
    resumed = copy.deepcopy(expected)
    teach(expected, TASKS[1:2])
    steps = stop_at(5, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        teach(resumed, TASKS[1:2], checkpoint_dir=tmp_path, checkpoint_steps=2)
    teach(resumed, TASKS[1:2], checkpoint_dir=tmp_path, checkpoint_steps=2)
    assert steps[1:] == [4, 5]
    assert resumed.bundle() == expected.bundle()


def test_ones_own_loop_adapts_and_distils(always_helps):
    model = adapting_model(patch_dropout=0)
    teach(model, TASKS[:1])
    before = features(model)
    data = tiny.dataset(TASKS[1], IMAGES)
    model.begin_task(data)
    pixels = model.preprocess(data[:]["image"])
    labels = torch.tensor([model.class_names.index(label) for label in data["label"]])
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 0.01)
    distillation = []
    for _ in range(5):
        output = model(pixels, labels)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        distillation.append(output.losses["distillation"].item())
    assert torch.equal(features(model), before)
    assert model.end_task(data) == "adapted"
    assert 0 <= distillation[0] < distillation[-1]
    assert not torch.allclose(features(model), before)


def test_ones_own_loop_does_not_train_on_the_images_that_judge():
    model = adapting_model()
    data = tiny.dataset(TASKS[0], IMAGES)
    model.begin_task(data)
    pixels = model.preprocess(data[:]["image"])
    pixels = (pixels + 0.02 * torch.randn_like(pixels)).requires_grad_()
    labels = torch.tensor([model.class_names.index(label) for label in data["label"]])
    is_held_out = model.eval().active_task.plan.is_held_out
    for loss in (model(pixels, labels).loss, F.cross_entropy(model(pixels).logits, labels)):
        (gradient,) = torch.autograd.grad(loss, pixels)
        assert is_held_out.sum() == 8 and torch.equal(gradient.flatten(1).any(dim=1), ~is_held_out)
    for rows in (is_held_out, labels >= 0):
        output = model(pixels[rows], labels[rows])
        assert_close(output.losses["classification"], F.cross_entropy(output.logits, labels[rows]))


@pytest.mark.parametrize("method", [name for name in METHODS if name != "zero-shot"])
def test_any_method_with_a_lora_can_adapt(method, always_helps):
    model = tiny.first_task_model(method, classifier="gaussian", lora_rank=2, adapt_every_task=True)
    assert teach(model, TASKS[:2], epochs=1, lora_learning_rate=0.001) == ["adapted"] * 2
    assert len(model.state.loras) == 2
    assert trainer_for(model).evaluate(tiny.dataset(model.class_names, seed=1)).accuracy > 0.7


def test_only_the_gaussian_classifier_adapts():
    assert adapting_model().config.adapt_every_task
    for classifier in ("paper", "statistics"):
        assert adapting_model(classifier=classifier).config.adapt_every_task is False
        with pytest.raises(ValueError, match='needs classifier="gaussian"'):
            replace(adapting_model().config, classifier=classifier)
    with pytest.raises(ValueError, match="Set lora_rank"):
        tiny.make_model("simplecil", classifier="gaussian", adapt_every_task=True)


def test_a_task_merges_no_earlier_tasks_lora_again(monkeypatch):
    model = tiny.teach(tiny.make_model("lora"))
    merged = []
    with_loras = backbone.with_loras

    def watched(encoder, loras, **options):
        merged.extend(map(id, loras))
        return with_loras(encoder, loras, **options)

    monkeypatch.setattr(backbone, "with_loras", watched)
    *earlier, newest = tiny.teach(model, tiny.TASKS[2:]).state.loras
    assert earlier and set(merged) == {id(newest)}


def test_a_model_learns_after_an_undo_in_inference_mode():
    model = tiny.teach(tiny.make_model("lora"))
    expected = tiny.probe(model)
    with torch.inference_mode():
        model.undo_task()
    assert torch.equal(tiny.probe(tiny.teach(model, tiny.TASKS[1:2])), expected)
