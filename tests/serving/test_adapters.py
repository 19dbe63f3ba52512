"""PEFT's habits: turning the adapter off, and serving many models from one base."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from continual_prompts import ContinualModel

from ..tiny import dataset, make_base, make_model, pictures, probe, probe_images, teach


@pytest.fixture(scope="module", params=["lora", "rainbow"])
def model(request):
    return teach(make_model(request.param), lora_learning_rate=0.01)


def test_without_the_adapter_the_features_are_the_bases_own_in_this_thread_alone(model):
    images = probe_images()
    adapted = model.embed(images)
    stock = F.normalize(make_base("vit")(model.preprocess(images)).last_hidden_state[:, 0])
    assert (adapted - stock).abs().max() > 0.01
    with model.disable_adapter(), ThreadPoolExecutor() as pool:
        torch.testing.assert_close(model.embed(images), stock)
        torch.testing.assert_close(pool.submit(model.embed, images).result(), adapted)
    assert torch.equal(model.embed(images), adapted)


def test_without_the_adapter_nothing_is_answered_or_learned(model):
    calls = [probe, lambda model: model.predict(pictures("ant")), lambda model: model.evaluate(dataset(["ant"])), teach]
    for call in calls:
        with pytest.raises(RuntimeError, match="disable_adapter"), model.disable_adapter():
            call(model)
    assert model.predict(pictures("ant"))[0][0]["label"] == "ant"


def test_a_compact_model_answers_alike_and_copies_no_weight_of_its_base(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    base = make_base("vit")
    compact = ContinualModel.from_pretrained(base, tmp_path / "model", compact=True)
    torch.testing.assert_close(probe(compact).softmax(dim=1), probe(model).softmax(dim=1), atol=5e-3, rtol=0)

    def copied(model):
        return {one.data_ptr() for one in model.parameters()} - {one.data_ptr() for one in base.parameters()}

    assert copied(model) and not copied(compact)
    assert compact.version == model.version
    with pytest.raises(ValueError, match="compact=True"):
        compact.save_pretrained(tmp_path / "again")
    with pytest.raises(ValueError, match="only to predict"):
        compact.rename_class("ant", "emmet")
