"""Examples, forgetting and removed tasks, against a model that was taught the right images from the start."""

import copy
import pickle
import random
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

from continual_prompts import ContinualModel
from continual_prompts.classifiers.moments import Moments, pooled_scatter
from continual_prompts.methods.base import same_task
from continual_prompts.methods.registry import METHODS

from .. import tiny
from ..tiny import TASKS, files_in, probe, trainer_for

FROZEN = {"method": "simplecil", "classifier": "gaussian"}
MODELS = {
    "adapting": {"adapt_every_task": True},
    "adapting-prompt": {"adapt_every_task": True, "lora_rank": 0},
    "two-passes": {"second_pass_threshold": 1},
    "protps": {"method": "protps", "second_pass_threshold": 1},
    "ranpac": {"method": "ranpac", "classifier": "gaussian", "lora_rank": 2},
    "hide-prompt": {"method": "hide-prompt", "classifier": "gaussian"},
}


def pairs(names, count=6, seed=0):
    return [(image, name) for name in names for image in tiny.pictures(name, count, seed)]


def learned(tasks, **settings):
    model = tiny.first_task_model(**settings or FROZEN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("continual_prompts.learning.every_task.helps", lambda *features: True)
        for data in tasks:
            trainer_for(model, epochs=None, steps=2, lora_learning_rate=0.01).train_task(data)
    return model


@cache
def _three_tasks(kind):
    return learned([pairs(names, 16) for names in TASKS], **MODELS[kind])


def three_tasks(kind="adapting"):
    return copy.deepcopy(_three_tasks(kind))


def reloaded(model, folder):
    model.save_pretrained(folder)
    return ContinualModel.from_pretrained(tiny.make_base("clip" if model.method.reads_text else "vit"), folder)


def assert_same_answers(model, expected):
    assert sorted(model.class_names) == sorted(expected.class_names)
    order = [model.class_names.index(name) for name in expected.class_names]
    one, other = (each.state.classifier.main.gaussians for each in (model, expected))
    features = expected.predictor.queries(expected.preprocess(tiny.probe_images()))
    assert_close(one.judge(features)[0][:, order], other.judge(features)[0], atol=2e-3, rtol=2e-3)


def term_means(model, task):
    return [one.terms[task].moments.get().means for one in model.state.classifier.passes]


@pytest.mark.parametrize("seed", range(5))
def test_moments_less_some_images_are_those_of_the_rest(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(5, (8 + 18 * seed,), generator=generator)
    features = torch.randn(len(labels), 20, generator=generator)
    gone = torch.rand(len(labels), generator=generator) < 0.4
    identity = torch.eye(20)
    less = Moments.of(features, labels, 5).reduced(identity).less(features[gone], labels[gone], identity)
    for label in range(5):
        rest = features[~gone & (labels == label)]
        assert less.counts[label] == len(rest)
        assert_close(less.means[label], rest.mean(dim=0).nan_to_num(), atol=1e-5, rtol=0)
        if (labels == label).sum() <= 17:  # all of its directions were kept
            own = less.directions[less.owners == label]
            assert_close(own.T @ own, (rest - rest.mean(dim=0)).T @ (rest - rest.mean(dim=0)), atol=1e-3, rtol=0)
    residuals = features[~gone] - less.means[labels[~gone]]
    scatter, freedom = pooled_scatter([less])
    assert_close(scatter.float(), residuals.T @ residuals, atol=1e-3, rtol=0)
    assert freedom == len(residuals) - len(labels[~gone].unique())


@pytest.mark.parametrize("seed", range(4))
def test_any_mending_equals_teaching_the_result(seed, tmp_path):
    rng = random.Random(seed)
    tasks = {f"task-{number}": pairs(names, 3) for number, names in enumerate([*TASKS, ["hen", "ibis"]], start=1)}
    tasks["task-3"] += pairs(["ant"], 2, seed=1)
    model = learned(tasks.values())
    examples = []
    for step, action in enumerate(rng.sample(["add", "add", "relabel", "forget", "forget", "remove", "undo"], 7)):
        holder = rng.choice([one for one in [*tasks.values(), examples] if one])
        if action == "add":
            examples += pairs([rng.choice(model.class_names)], 1, seed=10 + step)
            model.add_examples(examples[-1:])
        elif action == "forget":
            model.forget([holder.pop(rng.randrange(len(holder)))[0]])
        elif action == "relabel":
            image, label = holder.pop(rng.randrange(len(holder)))
            holder.append((image, rng.choice([name for name in model.class_names if name != label])))
            model.add_examples(holder[-1:])
        else:
            name = rng.choice(model.task_names[:-1]) if action == "remove" else model.task_names[-1]
            model.remove_task(name)
            gone = {label for _, label in tasks.pop(name)} - {label for task in tasks.values() for _, label in task}
            examples = [example for example in examples if example[1] not in gone]
        model = reloaded(model, tmp_path)
    assert model.task_names == list(tasks)
    assert_same_answers(model, learned([[pair for part in [*tasks.values(), examples] for pair in part]]))


def test_undo_takes_one_task_though_no_class_is_left():
    model = learned([pairs(["red"]), pairs(["green"])])
    model.add_examples(pairs(["green"], 1, seed=1))
    model.retire_class("red")
    model.undo_task()
    assert (model.task_names, model.class_names) == (["task-1"], [])


@pytest.mark.parametrize("seed", range(9))
def test_one_undo_takes_back_one_task_after_any_edits(seed, tmp_path):
    rng = random.Random(seed)
    names = ["red", "green", "blue"]
    model = learned([], method=["simplecil", "ranpac", "hide-prompt"][seed % 3], classifier="gaussian")
    tasks, images = [], []
    for step in range(16):
        classes = model.class_names
        actions = ["learn"] + ["undo", "add", "add", "repeat"] * (len(tasks) > 1) + ["remove"] * (len(tasks) > 2)
        action = rng.choice(actions + ["retire", "retire", "merge", "forget", "relabel"] * (len(classes) > 1))
        if action in ("learn", "repeat"):
            images = images if action == "repeat" else pairs(rng.sample(names, rng.choice([1, 1, 2])), 2, seed=step)
            tasks.append(f"step {step}")
            trainer_for(model, epochs=1).train_task(images, tasks[-1])
        elif action == "undo":
            model.undo_task()
            tasks.pop()
        elif action == "remove":
            name = rng.choice(tasks[:-1])
            try:
                model.remove_task(name)
                tasks.remove(name)
            except ValueError as error:
                assert "would have no class" in str(error)
        elif action == "add":
            model.add_examples(pairs([rng.choice(names)], 1, seed=step))
        elif action == "relabel":
            model.add_examples([(rng.choice(images)[0], rng.choice(names))])
        elif action == "forget":
            model.forget([rng.choice(images)[0]])
        elif action == "merge":
            model.rename_class(*rng.sample(classes, 2))
        else:
            model.retire_class(rng.choice(classes))
        model = reloaded(model, tmp_path) if rng.random() < 0.3 else model
        assert model.task_names == tasks
        assert not model.class_names or probe(model).isfinite().all()
    while tasks:
        assert model.task_names == tasks
        model.undo_task()
        tasks.pop()
        model = reloaded(model, tmp_path) if tasks else model


def rows_like(features, model):
    """How many rows of the model's saved tensors point along one of the `features`."""
    size = features.shape[1]
    tensors = (one for one in tiny.saved_tensors(model) if one.ndim and one.shape[-1] >= size)
    rows = torch.cat([one[..., :size].reshape(-1, size).float() for one in tensors])
    return int((F.normalize(rows) @ F.normalize(features).T).abs().amax(dim=1).gt(0.995).sum())


@pytest.mark.parametrize(
    ("method", "classifier"),
    [
        (method, classifier)
        for method in METHODS
        for classifier in ("gaussian", "statistics", "paper")
        if method != "lora" or classifier == "gaussian"
    ],
)
def test_no_file_keeps_the_feature_of_a_lone_image_that_was_taken_out(method, classifier):
    ((image, _),) = lone = pairs(["owl"], 1)
    whole = learned([pairs(["ant", "bee"], 2) + lone, pairs(["dog", "eel"], 2)], method=method, classifier=classifier)
    pixels = whole.preprocess([image])
    with torch.no_grad():
        features = torch.cat([whole.method.encode(pixels, task) for task in (None, same_task(pixels, 0))])
    assert rows_like(features, whole) or classifier == "paper"
    edits = [lambda model: model.retire_class("owl")]
    if classifier == "gaussian":
        edits += [
            lambda model: model.forget([image]),
            lambda model: model.remove_task("task-1"),
            lambda model: (model.add_examples([(image, "ant")]), model.forget([image])),
            lambda model: (model.rename_class("owl", "dog"), model.forget([image])),
        ]
    for edit in edits:
        edit(model := copy.deepcopy(whole))
        assert not rows_like(features, model) and probe(model).isfinite().all()


def test_a_prototype_becomes_the_mean_of_the_images_that_stay():
    model = three_tasks("protps")
    images = tiny.pictures("ant", 16)
    model.forget(images[:3])
    expected = F.normalize(model.embed(images[3:]).mean(dim=0), dim=0)
    assert_close(model.state.task_tensors[0]["prototypes"][0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["adapting", "adapting-prompt", "two-passes", "ranpac"])
@pytest.mark.parametrize("task", [0, 1])
def test_an_image_is_forgotten_in_the_features_that_it_was_learned_in(kind, task):
    """Once all but one of a class's images are gone, its mean is that image's feature, which has length 1."""
    model = three_tasks(kind)
    model.forget(tiny.pictures(TASKS[task][0], 16)[1:])
    for means in term_means(model, task):
        assert means[0].norm() == pytest.approx(1, abs=2e-4) and means[1].norm() < 0.9995


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_lives_on_after_every_kind_of_mending(kind, tmp_path):
    model = three_tasks(kind)
    before = probe(model)
    examples = pairs(["hen", "ant"], 4, seed=1)
    report = model.add_examples(examples)
    assert (len(report.added), report.new_classes, len(model.task_names)) == (8, ["hen"], 3)
    assert model.predict(tiny.pictures("hen", 1, seed=2))[0][0]["label"] == "hen"
    undone = reloaded(model, tmp_path)
    assert model.forget(examples).removed_classes == ["hen"]
    assert_close(probe(model), before, atol=0.1, rtol=0)

    undone.remove_task("task-2")
    trainer_for(undone, epochs=1).train_task(pairs(["dog", "ibis"]), "task-2")
    for tasks, classes in [(["task-1", "task-3"], ["fox", "gnu", "hen"]), (["task-1"], ["hen"])]:
        undone.undo_task()
        undone = reloaded(undone, tmp_path)
        assert (undone.task_names, undone.class_names) == (tasks, TASKS[0] + classes)
        assert probe(undone).isfinite().all()
    assert undone.predict(tiny.pictures("hen", 1, seed=2))[0][0]["label"] == "hen"
    undone.undo_task()
    assert undone.class_names == undone.task_names == []


def test_a_class_of_examples_joins_classes_by_name():
    model = three_tasks("protps")
    model.add_classes(["owl"])
    model.add_examples(pairs(["hen"], 4))
    assert probe(model).isfinite().all()
    model.undo_task()
    assert model.class_names[-2:] == ["gnu", "hen"]


def test_undoing_again_and_again_goes_back_through_the_features():
    model = three_tasks()
    for tasks in (2, 1):
        model.undo_task()
        expected = learned([pairs(names, 16) for names in TASKS[:tasks]], **MODELS["adapting"])
        assert torch.equal(model.embed(tiny.probe_images()), expected.embed(tiny.probe_images()))
        assert_same_answers(model, expected)


def test_a_correction_costs_no_undo_and_follows_the_features_back(tmp_path):
    model, expected = three_tasks(), three_tasks()
    example = pairs(["ant"], 1, seed=1)
    model.add_examples(example + pairs(["fox"], 1, seed=1))
    in_later_features = term_means(model, -1)[0][0]
    model = reloaded(model, tmp_path)
    model.undo_task()
    expected.undo_task()
    assert model.class_names == expected.class_names
    assert_close(model.state.training.get(), expected.state.training.get())
    truth = F.normalize(expected.predictor.queries(expected.preprocess([example[0][0]])))[0]
    assert torch.dist(term_means(model, -1)[0][0], truth) < 0.5 * torch.dist(in_later_features, truth)


@pytest.mark.parametrize("name", ["task-2", "task-3"])
def test_a_relabelled_image_stays_and_goes_with_the_task_that_brought_it(name, caplog):
    model = learned([pairs(names) for names in TASKS])
    own = TASKS[model.task_names.index(name)][0]
    earlier, its_own = tiny.pictures("ant")[0], tiny.pictures(own)[0]
    model.add_examples([(earlier, own), (its_own, "ant")])
    model.remove_task(name)
    counts = dict(zip(model.class_names, model.state.classifier.main.counts().tolist(), strict=True))
    assert (counts["ant"], counts[own]) == (5, 1) and "1 example(s) went" in caplog.text
    assert model.forget([earlier, its_own]).unknown == ["image 1"]


def test_examples_revive_a_model_that_has_no_class_left():
    model = learned([pairs(["ant"]), pairs(["bee"])])
    model.retire_class("ant")
    model.undo_task()
    model.add_examples(pairs(["cat"]))
    assert model.predict(tiny.pictures("cat", 1))[0][0]["label"] == "cat"


def test_a_correction_writes_no_large_file_again(tmp_path):
    model = reloaded(three_tasks(), tmp_path)
    before = files_in(tmp_path)
    model.add_examples(pairs(["ant"], 1, seed=1))
    model.save_pretrained(tmp_path)
    written = {name.partition("-")[0] for name in files_in(tmp_path).keys() - before.keys()}
    assert written == {"shared", "statistics/003", "tasks/003"}


def test_a_forgotten_image_leaves_every_file_and_no_undo_brings_it_back(tmp_path):
    model = reloaded(three_tasks(), tmp_path)
    image = tiny.pictures("ant", 16)[0]
    known = model.state.finished[0].known_images.get()
    traces = [known[column][:1].numpy().tobytes() for column in ("hashes", "pixels")]
    assert all(trace in b"".join(files_in(tmp_path).values()) for trace in traces)
    model.forget([image])
    model = reloaded(model, tmp_path)
    assert not any(trace in b"".join(files_in(tmp_path).values()) for trace in traces)
    model.undo_task()
    assert model.forget([image]).unknown and model.state.classifier.main.counts()[0] == 15


def test_a_file_and_its_pixels_are_one_image_and_strangers_are_named(tmp_path, caplog):
    folder = tiny.write_folder(tmp_path / "photos", TASKS[0])
    stranger = tiny.write_folder(tmp_path / "others", ["ant"], 1, seed=5) / "ant/0.png"
    model = learned([folder])
    report = model.forget([Image.open(folder / "ant/0.png"), folder / "ant/0.png", folder / "bee", stranger])
    assert (len(report.forgotten), report.unknown, report.removed_classes) == (8, [str(stranger)], ["bee"])
    assert str(stranger) in caplog.text and model.state.classifier.main.counts().tolist() == [5, 6]


def test_examples_count_once_and_replace_every_other_label():
    image = tiny.pictures("ant")[0]
    model = learned([pairs(TASKS[0]), [(image, "bee")]])
    assert model.add_examples([(image, "cat"), (image, "cat")]).relabelled == ["image 0", "image 1"]
    history = model.state.history
    assert model.add_examples([(image, "cat")]).known == ["image 0"] and model.state.history == history
    assert model.state.classifier.main.counts().tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda model: model.add_examples([(tiny.pictures("ant")[0], name) for name in ("bee", "cat")]), "both as"),
        (lambda model: model.add_examples(pairs(["Ant"])), "differ only in case"),
        (lambda model: model.forget([tiny.pictures("ant")[0], "missing.jpg"]), "missing.jpg"),
        (lambda model: model.forget(pairs(TASKS[0] + TASKS[1])), "all the images"),
        (lambda model: model.forget([]), "No image"),
        (lambda model: model.remove_task("task1"), "Did you mean 'task-1'"),
    ],
)
def test_a_refused_mending_changes_nothing(change, complaint):
    model = learned([pairs(names) for names in TASKS[:2]])
    state = model.state
    with pytest.raises(ValueError, match=complaint):
        change(model)
    assert model.state is state


@pytest.mark.parametrize("classifier", ["statistics", "paper"])
def test_other_classifiers_say_which_can(classifier):
    model = learned([pairs(names) for names in TASKS], method="simplecil", classifier=classifier)
    model.remove_task("task-3")
    for change in (
        model.add_examples,
        model.forget,
        lambda _: model.remove_task("task-1"),
        lambda _: model.undo_task(),
    ):
        with pytest.raises(ValueError, match='classifier="gaussian" can'):
            change(pairs(["ant"]))
    assert model.task_names == ["task-1", "task-2"]


def test_mending_ignores_the_callers_modes():
    model, expected = three_tasks(), three_tasks()
    example = [(tiny.pictures("ant", 16)[0], "bee")]
    with torch.autocast("cpu"), torch.inference_mode():
        model.add_examples(example)
    expected.add_examples(example)
    assert torch.equal(probe(model), probe(expected))


def test_embeddings_are_the_bases_unit_class_tokens_until_a_task_adapts_them():
    model, images = tiny.first_task_model(**FROZEN), tiny.probe_images()
    expected = F.normalize(tiny.make_base("vit")(model.preprocess(images)).last_hidden_state[:, 0])
    assert_close(model.embed(images, batch_size=3), expected, atol=1e-5, rtol=0)
    assert model.embed([]).shape == (0, 24) and not torch.allclose(three_tasks().embed(images), expected, atol=1e-2)


@pytest.mark.parametrize("kind", ["adapting", "protps"])
def test_a_copy_for_predicting_answers_alike_and_holds_no_hash(kind, tmp_path):
    model = three_tasks(kind)
    model.add_examples(pairs(["hen"], 2))
    model.save_pretrained(tmp_path / "small", inference_only=True)
    files = files_in(tmp_path / "small")
    assert not [name for name in files if name.startswith(("training", "statistics"))]
    assert not any(b"data_digest" in content or b"images/" in content for content in files.values())
    base = tiny.make_base("clip" if kind == "protps" else "vit")
    small = reloaded(ContinualModel.from_pretrained(base, tmp_path / "small"), tmp_path / "again")
    assert torch.equal(probe(small), probe(model))
    with pytest.raises(ValueError, match="saved only to predict"):
        trainer_for(small).train_task(pairs(["ibis"]))
    with pytest.raises(ValueError, match="saved only to predict"):
        trainer_for(small).plan_task(pairs(["ibis"]))
    assert torch.equal(probe(pickle.loads(pickle.dumps(small))), probe(model))
    twice = [(image, label) for image, _ in pairs(["ibis"], 1) for label in ("ibis", "jay")]
    assert {suspect.reason for suspect in small.suspect_labels(twice + pairs(["kite"]))} == {"same picture"}
    model.save_pretrained(tmp_path / "whole")
    with pytest.raises(FileExistsError, match="holds the whole model"):
        model.save_pretrained(tmp_path / "whole", inference_only=True)


def test_a_new_class_that_resembles_a_known_one_gets_a_warning(caplog):
    model = learned([pairs(["ant", "bee"])])
    model.add_examples(pairs(["dog"], 1))
    assert "new class" not in caplog.text
    model.add_examples([(tiny.pictures("bee", 1, 5)[0], "bees")])
    assert "'bees' is a new class. If you meant 'bee'" in caplog.text
