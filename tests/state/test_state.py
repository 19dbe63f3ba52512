"""A model's state changes whole or not at all, and only through the model's own calls."""

import copy
import dataclasses
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from continual_prompts import ContinualModel, ProTPSConfig, RainbowPromptConfig, get_continual_model
from continual_prompts.storage.files import SavedModel
from continual_prompts.training.loop import TrainingLoop

from .. import tiny
from ..tiny import TASKS, dataset, probe, teach, trainer_for


@pytest.fixture(scope="module")
def taught():
    return teach(tiny.first_task_model(), epochs=1)


@pytest.fixture
def model(taught):
    return copy.deepcopy(taught)


@pytest.mark.parametrize("cast", [lambda model: model.to(torch.bfloat16), ContinualModel.half, ContinualModel.double])
def test_a_cast_is_refused_and_loses_nothing(cast, model, taught):
    with pytest.raises(TypeError, match="stays in float32"):
        cast(torch.nn.Sequential(model))
    assert model.float().to("cpu").bundle() == taught.bundle() and torch.equal(probe(model), probe(taught))


@pytest.mark.parametrize(
    ("name", "value"),
    [("classifier", "paper"), ("priors", "empirical"), ("image_size", 8), ("prompt_length", 4), ("lora_rank", 0)],
)
def test_a_models_settings_are_fixed_but_a_copy_of_them_is_free(name, value, model):
    for own in (model, pickle.loads(pickle.dumps(model))):
        with pytest.raises(ValueError, match=f"{name} is .* cannot change"):
            setattr(own.config, name, value)
    for free in (copy.copy(model.config), copy.deepcopy(model.config), dataclasses.replace(model.config)):
        setattr(free, name, value)
        assert getattr(free, name) == value != getattr(model.config, name)


def test_adjustable_settings_are_checked_and_the_preprocessing_is_fixed(model):
    model.config.second_pass_threshold = 1
    with pytest.raises(ValueError, match="from 0 to 1"):
        model.config.second_pass_threshold = 70
    with pytest.raises(ValueError, match="mean is"):
        model.preprocessing.mean = (0, 0, 0)
    assert model.config.second_pass_threshold == 1 and vars(model.config) == model.config.to_dict()


@pytest.mark.parametrize("config_class", [RainbowPromptConfig, ProTPSConfig])
def test_a_model_resolves_a_config_of_its_own(config_class):
    config = config_class(classifier="statistics")
    model = get_continual_model(tiny.make_base("clip"), config, tiny.make_processor())
    assert (model.config.projection_size, model.config.image_size) == (8 * model.embed([]).shape[1], tiny.SIZE)
    assert config == config_class(classifier="statistics")
    with pytest.raises(ValueError, match="adapt_every_task needs"):
        config_class(classifier="statistics", adapt_every_task=True)


def test_a_configs_dictionary_holds_plain_text():
    config = RainbowPromptConfig()
    assert {type(values["classifier"]) for values in (config.to_dict(), dataclasses.asdict(config))} == {str}


def test_edits_ignore_the_callers_autocast(model, taught):
    expected = copy.deepcopy(taught)
    for one, enabled in [(model, True), (expected, False)]:
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            one.retire_class("ant")
            one.rename_class("bee", "dog")
    assert model.bundle() == expected.bundle()


def test_a_state_dict_of_other_learning_is_refused(model, taught):
    retired = copy.deepcopy(taught)
    retired.retire_class("ant")
    edited = {name: -tensor if name.endswith(".prompt") else tensor for name, tensor in model.state_dict().items()}
    for other in (teach(tiny.first_task_model(), epochs=1, seed=1).state_dict(), retired.state_dict(), edited):
        with pytest.raises(RuntimeError, match="Use save_pretrained"):
            model.load_state_dict(other)
    model.load_state_dict(taught.state_dict())
    assert torch.equal(probe(model), probe(taught))


def test_an_open_tasks_state_dict_loads():
    model, data = tiny.first_task_model(), dataset(TASKS[0])
    model.begin_task(data)
    best, expected = copy.deepcopy(model.state_dict()), probe(model.eval())
    for parameter in model.active_task.trainable.parameters():
        parameter.data += torch.randn_like(parameter)
    assert not torch.equal(probe(model), expected)
    model.load_state_dict(best)
    assert torch.equal(probe(model), expected)


@pytest.mark.parametrize("tasks_before", [TASKS[:1], TASKS[:2]])
def test_predicting_goes_on_during_training(tasks_before, monkeypatch):
    model, images = teach(tiny.first_task_model(), tasks_before, epochs=1), tiny.probe_images()
    expected, seen, take_step = (
        (model.class_names, model.predict(images), probe(model).tolist()),
        [],
        TrainingLoop._step,
    )

    def look():
        return model.class_names, model.predict(images), probe(model).tolist()

    def step_and_look(*arguments):
        take_step(*arguments)
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(look).result(timeout=60))

    monkeypatch.setattr(TrainingLoop, "_step", step_and_look)
    teach(model, TASKS[2:], gradient_checkpointing=True)
    assert seen == [expected] * 4


def test_a_call_sees_one_state_whatever_happens_between_its_batches(model, taught, monkeypatch):
    images, changes = tiny.probe_images(), iter(["ant", "cat", "dog"])
    expected, answer = taught.predict(images, batch_size=2), type(model.predictor).answer

    def answer_and_retire(predictor, pixel_values):
        if name := next(changes, None):
            model.retire_class(name)
        return answer(predictor, pixel_values)

    monkeypatch.setattr(type(model.predictor), "answer", answer_and_retire)
    assert model.predict(images, batch_size=2) == expected and model.class_names == ["bee", "eel"]


def test_a_change_from_another_thread_waits_for_the_task_and_is_not_lost(model, monkeypatch):
    retiring, take_step = threading.Thread(target=model.retire_class, args=["ant"]), TrainingLoop._step

    def step(loop, objective, number, parts):
        if number == 0:
            retiring.start()
            retiring.join(0.2)
        take_step(loop, objective, number, parts)

    monkeypatch.setattr(TrainingLoop, "_step", step)
    teach(model, TASKS[2:])
    retiring.join()
    assert model.class_names == ["bee", "cat", "dog", "eel", "fox", "gnu"]


@pytest.mark.parametrize("classifier", ["gaussian", "statistics"])
def test_end_task_with_other_images_makes_their_queries_as_chosen(classifier):
    trainer = trainer_for(tiny.first_task_model(classifier=classifier), epochs=1)
    trainer.train_task(dataset(TASKS[0], 40))  # large enough to be trusted
    model, final = trainer.model, dataset(TASKS[1], 3, seed=5)
    expected = copy.deepcopy(model)
    for one, first in [(model, dataset(TASKS[1], 1)), (expected, final)]:
        one.begin_task(first)
        one.end_task(final)
        one.config.second_pass_threshold = 0
    assert model.state.classifier.query_task == 0
    assert_close(probe(model), probe(expected))


@pytest.mark.parametrize("step", [0, 5])
def test_a_file_that_changes_during_training_is_noticed(step, tmp_path, monkeypatch):
    model, folder, take_step = tiny.first_task_model(), tiny.write_folder(tmp_path, TASKS[0]), TrainingLoop._step

    def swap(loop, objective, number, parts):
        if number == step:
            shutil.copy(folder / "bee" / "0.png", folder / "ant" / "0.png")
        take_step(loop, objective, number, parts)

    monkeypatch.setattr(TrainingLoop, "_step", swap)
    with pytest.raises(ValueError, match=r"ant.0\.png has changed"):
        trainer_for(model).train_task(folder)
    assert model.task_names == []


@pytest.mark.parametrize("variant", ["rainbow", "rainbow-statistics", "rainbow-paper", "ranpac-lora", "l2p"])
def test_a_huge_learning_rate_is_named(variant):
    method, settings = tiny.variants()[variant]
    model = tiny.make_model(method, **settings)
    with pytest.raises(FloatingPointError, match="lower learning rate"):
        teach(model, TASKS[:1], epochs=None, steps=2, learning_rate=1e25, lora_learning_rate=1e25)
    assert model.task_names == []


def test_predicting_reads_only_the_task_files_and_the_shared_one(model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path)
    read, content = [], SavedModel.content
    monkeypatch.setattr(SavedModel, "content", lambda saved, file: read.append(file) or content(saved, file))
    probe(ContinualModel.from_pretrained(tiny.make_base("vit"), tmp_path))
    manifest = model.bundle().manifest
    assert read == [*(task.file for task in manifest.tasks), manifest.shared]


def test_a_loaded_model_outlives_its_folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    loaded = ContinualModel.from_pretrained(tiny.make_base("vit"), tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    assert dict(loaded.bundle().contents) == dict(model.bundle().contents)
