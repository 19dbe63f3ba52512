"""The behaviour that every registered method must have."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from continual_prompts import ContinualModel
from continual_prompts.predicting.predictor import OnePassPredictor, Predictor

from .. import tiny
from ..tiny import TASKS, dataset, files_in, probe, teach, trainer_for

VARIANTS = tiny.variants()


class Case:
    """One variant. It is trained once, and tests that change a model or a folder get a copy."""

    def __init__(self, name, saved):
        self.method, self.settings = VARIANTS[name]
        self.kind = tiny.kind_for(self.method)
        self.base = tiny.make_base(self.kind)
        self.taught = self.new_model(self.base)
        self.earlier = []  # the model after no task, and after one
        for names in TASKS[:2]:
            self.earlier.append(copy.deepcopy(self.taught))
            teach(self.taught, [names])
        self.logits = probe(self.taught)
        self.manifest = self.taught.bundle().manifest
        self.saved = saved
        self.taught.save_pretrained(saved)

    @cached_property
    def taught_further(self):
        return teach(copy.deepcopy(self.taught), TASKS[2:])

    def new_model(self, base=None):
        return tiny.make_model(self.method, base, **self.settings)

    def load(self, folder):
        return ContinualModel.from_pretrained(base_of(self.kind), folder)


@cache
def base_of(kind):
    """To load onto. It has the weights of a case's own base, and is another object."""
    return tiny.make_base(kind)


@pytest.fixture(scope="module", autouse=True)
def adapting_always_helps():
    """On a random base it seldom does, and these tests must meet models whose features have changed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("continual_prompts.learning.every_task.helps", lambda *_: True)
        yield


@pytest.fixture(scope="module", params=VARIANTS)
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp("saved") / "model")


@pytest.fixture
def model(case):
    return copy.deepcopy(case.taught)


@pytest.fixture
def folder(case, tmp_path):
    return shutil.copytree(case.saved, tmp_path / "model")


def test_it_learns(case):
    if case.method in ("zero-shot", "coop", "attriclip"):
        pytest.skip("it classifies by text alone, and a random text tower knows no names")
    model = teach(case.new_model(), epochs=8, augmentation="none")
    assert trainer_for(model).evaluate(dataset(model.class_names, seed=1)).accuracy > 0.5  # chance is 0.2


def test_a_default_model_meets_its_own_mode():
    method, settings = VARIANTS["rainbow"]
    model = tiny.make_model(method, **settings)
    assert trainer_for(model).train_task(tiny.task_for(model, TASKS[0])).adaptation == "adapted"
    assert type(model.predictor) is OnePassPredictor


def test_logits_are_the_same_alone_and_in_any_batch(model):
    pixels, together = model.preprocess(tiny.probe_images()), probe(model)
    assert_close(torch.cat([model(image[None]).logits.cpu() for image in pixels]), together, atol=1e-4, rtol=1e-4)
    for seed in range(3):
        rows = torch.randint(len(pixels), (5,), generator=torch.Generator().manual_seed(seed))
        assert_close(model(pixels[rows]).logits.cpu(), together[rows], atol=1e-4, rtol=1e-4)


def test_two_threads_get_the_answers_of_one(model):
    images = list(model.preprocess(tiny.probe_images()).split(1))
    with ThreadPoolExecutor(2) as pool:
        threaded = list(pool.map(lambda image: model(image).logits, images * 4))
    assert_close(threaded, [model(image).logits for image in images] * 4)


def test_predictions_logits_and_evaluation_agree(model):
    data = dataset(model.class_names, seed=1)[:]
    scores = model(model.preprocess(data["image"])).logits.softmax(dim=1)
    predictions = model.predict(data["image"], top_k=99, batch_size=7)
    for row, top in zip(scores.tolist(), predictions, strict=True):
        expected = dict(zip(model.class_names, row, strict=True))
        assert {one["label"]: one["score"] for one in top} == pytest.approx(expected, abs=1e-4)
    right = sum(top[0]["label"] == label for top, label in zip(predictions, data["label"], strict=True))
    assert trainer_for(model).evaluate(dataset(model.class_names, seed=1)).accuracy == right / len(predictions)


def test_reloading_is_exact(case, folder, tmp_path):
    loaded = case.load(folder)
    assert torch.equal(probe(loaded), case.logits)
    assert (loaded.class_names, loaded.task_names) == ([*TASKS[0], *TASKS[1]], ["task-1", "task-2"])
    loaded.save_pretrained(tmp_path / "elsewhere" / "model")
    assert files_in(tmp_path / "elsewhere" / "model") == files_in(folder)


def test_the_base_model_never_changes(case):
    base, fresh = case.base, tiny.make_base(case.kind)
    assert_close(base.state_dict(), fresh.state_dict(), atol=0, rtol=0)
    assert all(parameter.requires_grad and parameter.grad is None for parameter in base.parameters())
    inputs = {"pixel_values": torch.randn(2, 3, tiny.SIZE, tiny.SIZE)}
    if case.kind == "clip":
        inputs |= tiny.tokenizer()(["a cat", "an old dog"], padding=True, return_tensors="pt")
    output = "logits_per_image" if case.kind == "clip" else "last_hidden_state"
    assert torch.equal(base(**inputs)[output], fresh(**inputs)[output])


def test_earlier_task_files_never_change(case, folder):
    before = files_in(folder / "tasks")
    case.taught_further.save_pretrained(folder)
    after = files_in(folder / "tasks")
    assert len(after) == 3 and before.items() <= after.items()
    assert (
        len(files_in(folder)) <= 2 * 3 + 6
    )  # with statistics, the config, the card, and two shared and training files each


def test_learning_after_a_reload_equals_learning_without_one(case, folder):
    assert torch.equal(probe(teach(case.load(folder), TASKS[2:])), probe(case.taught_further))


class NoRacingSums(TorchDispatchMode):
    """The gradient of `table[indices]` varies from run to run where an index repeats, but only in large tensors."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "index_put" in function.__name__ and args[3:4] == (True,):  # it accumulates
            target, indices = args[:2]
            cells = torch.arange(target.numel()).view(target.shape)
            written = torch.ops.aten.index(cells, indices)
            assert written.unique().numel() == written.numel()
        return function(*args, **(kwargs or {}))


def test_no_gradient_depends_on_the_order_of_threads(model):
    with NoRacingSums():
        teach(model, [["yak", "zebu"]])


@pytest.mark.parametrize("role", ["task", "shared", "training", "statistics", "config"])
def test_a_damaged_or_missing_file_is_refused_by_name(case, folder, role):
    manifest = case.manifest
    files = {"task": manifest.tasks[1].file, "shared": manifest.shared, "training": manifest.training}
    files["statistics"] = manifest.statistics[0]
    path = folder / (files[role].path if role in files else "continual_config.json")
    content = path.read_bytes()
    path.write_bytes(content[:-2] + bytes([content[-2] ^ 1]) + content[-1:])
    with pytest.raises(ValueError, match=f"{path.name} is damaged"):
        teach(case.load(folder), TASKS[2:])
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"{path.name} is missing"):
        teach(case.load(folder), TASKS[2:])


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"?")], ids=["deleted", "damaged"])
def test_predicting_needs_only_the_task_files_and_the_shared_one(case, folder, harm):
    manifest = case.manifest
    needed = {manifest.shared.path, *(task.file.path for task in manifest.tasks)}
    for path in {file.path for file in manifest.files} - needed:
        harm(folder / path)
    assert torch.equal(probe(case.load(folder)), case.logits)


def test_a_base_with_other_weights_is_refused(case, folder):
    with pytest.raises(ValueError, match=r"(ViT|CLIP)Model has other weights"):
        ContinualModel.from_pretrained(tiny.make_base(case.kind, seed=1), folder)


@pytest.mark.parametrize("tasks_before", [0, 1])
def test_an_interrupted_task_leaves_the_model_as_it_was(case, tasks_before, monkeypatch):
    model = copy.deepcopy(case.earlier[tasks_before])
    before = model.bundle()

    def interrupt_once(*arguments):  # as late as can be: the new state is complete
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(Predictor, "__init__", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        teach(model, [["yak", "zebu"]])
    assert model.bundle() == before
    assert not any(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(probe(teach(model, TASKS[tasks_before:2])), case.logits)


def test_a_returning_class_keeps_one_output(model):
    report = trainer_for(model).train_task(dataset(["cat", "fox"], seed=2))
    assert (report.new_classes, report.returning_classes) == (["fox"], ["cat"])
    assert model.class_names == ["ant", "bee", "cat", "dog", "eel", "fox"]
    assert probe(model).shape[1] == 6 and probe(model).isfinite().all()


def test_ones_own_loop_can_teach(case):
    model = case.new_model()
    for names in TASKS[:2]:
        data = tiny.task_for(model, names)
        model.begin_task(data)
        pixels = model.preprocess(data[:]["image"])
        labels = torch.tensor([model.class_names.index(label) for label in data["label"]])
        if case.method in ("rainbow", "lora"):  # their heads start from the class means, which leaves nothing to learn
            labels = labels.flip(0)
        if parameters := [parameter for parameter in model.parameters() if parameter.requires_grad]:
            optimizer, start = torch.optim.Adam(parameters, 1e-3), model.eval()(pixels, labels).loss
            for _ in range(30):  # enough to outweigh the noise of gates and dropped patches
                model.train()(pixels, labels).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            assert model.eval()(pixels, labels).loss < start
        model.end_task(data)
        finished = model.bundle().manifest  # which has the files' checksums
        for parameter in parameters:  # as an optimiser that is kept for the next task would
            parameter.data.zero_()
        assert model.bundle().manifest == finished
    assert probe(model).shape[1] == 5 and probe(model).isfinite().all()


@pytest.mark.parametrize("tasks_before", [0, 1])
def test_the_forecast_has_the_steps_that_are_then_taken(case, tasks_before):
    before, after = [*case.earlier, case.taught][tasks_before : tasks_before + 2]
    expected = trainer_for(before).forecast(tiny.task_for(before, TASKS[tasks_before]))
    assert expected.steps == after.state.steps_taken - before.state.steps_taken
