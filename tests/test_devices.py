"""The main paths on a pretend device, so that a machine without a GPU notices a tensor on the wrong one."""

import pytest
import torch
from accelerate import Accelerator
from torch.testing import assert_close

from continual_prompts import ContinualModel
from continual_prompts.methods import rainbow
from continual_prompts.serving.explanation import grad_cams
from continual_prompts.serving.pipeline import pipeline

from . import tiny
from .pretend_device import DEVICE, PretendDevice
from .tiny import TASKS, dataset

QUICKLY = {"epochs": None, "steps": 2}


@pytest.fixture(autouse=True)
def pretend_device(monkeypatch):
    monkeypatch.setattr(Accelerator, "device", DEVICE)
    with PretendDevice():
        yield


def use_save_and_learn_on(model, kind, folder):
    assert model.device == DEVICE
    images = tiny.probe_images()[:4]
    assert pipeline(model)(images, top_k=1) == model.predict(images)
    assert tiny.trainer_for(model).evaluate(dataset(TASKS[0], 2, seed=1)).images == 6
    assert grad_cams(model, model.preprocess(images[:1]), 0)["model"].numpy().shape == (4, 4)
    model.save_pretrained(folder)
    loaded = ContinualModel.from_pretrained(tiny.make_base(kind), folder).cpu()
    assert loaded.device != DEVICE
    assert_close(tiny.probe(loaded), tiny.probe(model), atol=1e-4, rtol=0)
    tiny.teach(loaded, [["cat", "fox"]], **QUICKLY).retire_class("bee")
    loaded.undo_task()
    assert tiny.probe(loaded).isfinite().all()


@pytest.mark.parametrize("variant", ["rainbow", "rainbow-paper", "simplecil-statistics", "protps", "l2p", "ranpac"])
def test_methods_of_each_kind(variant, tmp_path):
    method, settings = tiny.variants()[variant]
    model = tiny.teach(tiny.make_model(method, **settings), **QUICKLY)
    use_save_and_learn_on(model, tiny.kind_for(method), tmp_path)


def test_a_model_that_adapts_to_every_task(tmp_path, monkeypatch):
    monkeypatch.setattr("continual_prompts.learning.every_task.helps", lambda *_: True)
    model = tiny.first_task_model(adapt_every_task=True)
    for names in TASKS[:2]:
        assert tiny.trainer_for(model, **QUICKLY).train_task(dataset(names, 16)).adaptation == "adapted"
    tiny.trainer_for(model).calibrate(dataset(model.class_names, 10, seed=5), max_error=0.3)
    assert model.embed(tiny.pictures("ant", 1)).numpy().shape == (1, 24)
    assert model.predict(tiny.pictures("ant", 1), classes=["ant", "dog"], threshold=0)[0][0]["label"] == "ant"
    use_save_and_learn_on(model, "vit", tmp_path)


def test_classes_by_name(tmp_path):
    model = tiny.teach(tiny.make_model("protps", tiny.make_base("siglip")), **QUICKLY)
    model.add_classes(["yak"])
    use_save_and_learn_on(model, "siglip", tmp_path)


def test_a_tensor_that_is_left_on_the_cpu_is_noticed(monkeypatch):
    monkeypatch.setattr(rainbow, "send", lambda tensor, device: tensor)
    with pytest.raises(RuntimeError, match="same device"):
        tiny.teach(tiny.first_task_model(), **QUICKLY)


def test_the_pretend_device_refuses_what_a_gpu_does():
    here, there = torch.arange(3), torch.arange(3).to(DEVICE)
    assert (there[here] * here.sum()).device == DEVICE and there.cpu().numpy().tolist() == [0, 1, 2]
    for mistake in (lambda: here + there, lambda: here[there], lambda: there.index_select(0, here), there.numpy):
        with pytest.raises((RuntimeError, TypeError), match="device"):
            mistake()
