"""A first look at a shrunk image, which passes on only the unsure ones."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import transformers

from continual_prompts import (
    ContinualLoraConfig,
    ContinualModel,
    ExportedModel,
    combine,
    explain,
    export_onnx,
    get_continual_model,
    pipeline,
)
from continual_prompts.classifiers import scales
from continual_prompts.utils.lazy import Lazy

from .. import tiny

GLANCE = tiny.SIZE // 2


def new_model(method="lora", kind="vit", **settings):
    return tiny.make_model(method, tiny.make_base(kind), glance_size=GLANCE, **settings)


def fine_base():
    """With so many patches that it glances by default."""
    torch.manual_seed(0)
    return transformers.ViTModel(transformers.ViTConfig(**tiny.VISION | {"patch_size": 1}, intermediate_size=48))


@pytest.fixture(scope="module", params=["lora", "rainbow"])
def folder(request, tmp_path_factory):
    model = tiny.teach(new_model(request.param))
    model.save_pretrained(folder := tmp_path_factory.mktemp("glancing"))
    return folder


@pytest.fixture
def model(folder):
    return ContinualModel.from_pretrained(tiny.make_base("vit"), folder)


def logits_at(model, threshold):
    model.config.second_pass_threshold = threshold
    return tiny.probe(model)


def middle_threshold(model):
    return float(logits_at(model, 0).softmax(dim=1).amax(dim=1).double().quantile(0.5))


def accuracy_at(model, threshold):
    model.config.second_pass_threshold = threshold
    return model.evaluate(tiny.dataset(model.class_names, seed=5)).accuracy


@pytest.mark.parametrize(
    ("method", "settings", "size"),
    [
        ("lora", {}, 8),
        ("rainbow", {}, 8),
        ("lora", {"image_size": 15}, 7),
        ("lora", {"image_size": 13}, 0),
        ("lora", {"lora_rank": 0}, 0),
        ("rainbow", {"adapt_every_task": False}, 0),
        ("rainbow", {"classifier": "paper"}, 0),
        ("simplecil", {}, 0),
    ],
)
def test_only_a_model_of_many_patches_that_adapts_to_every_task_glances_by_default(method, settings, size):
    assert tiny.make_model(method, fine_base(), **settings).config.glance_size == size


@pytest.mark.parametrize(("method", "size"), [("lora", 3), ("lora", tiny.SIZE), ("simplecil", 8), ("l2p", 8)])
def test_a_glance_that_cannot_work_is_refused(method, size):
    with pytest.raises(ValueError, match="glance_size"):
        tiny.make_model(method, glance_size=size)


@pytest.mark.parametrize("kind", ["vit", "deit", "dinov2", "registers", "dinov3", "clip", "siglip"])
def test_a_glance_sees_what_a_model_of_its_size_sees(kind):
    model = new_model(kind=kind)
    small = tiny.make_model("lora", tiny.make_base(kind), image_size=GLANCE)
    pixel_values = model.preprocess(tiny.probe_images())
    resized = F.interpolate(pixel_values, GLANCE, mode="bicubic", antialias=True)
    glances = model.method.encode(model.method.backbone.image.shrunk(pixel_values))
    torch.testing.assert_close(glances, small.method.encode(resized), atol=1e-5, rtol=0)


def test_an_unsure_image_gets_the_answer_of_a_model_that_never_glances():
    plain = tiny.teach(tiny.make_model("lora"))
    torch.testing.assert_close(logits_at(tiny.teach(new_model()), 1), tiny.probe(plain))


def test_only_the_unsure_images_are_encoded_whole(model):
    glanced, whole = logits_at(model, 0), logits_at(model, 1)
    threshold = middle_threshold(model)
    is_unsure = glanced.softmax(dim=1).amax(dim=1) < threshold
    shapes = []
    model.method.backbone.image.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[::3]))
    torch.testing.assert_close(logits_at(model, threshold), whole.where(is_unsure[:, None], glanced), atol=1e-3, rtol=0)
    assert shapes == [(14, GLANCE), (7, tiny.SIZE)]


def test_batches_the_pipeline_and_onnx_agree_with_predict(model, tmp_path):
    model.config.second_pass_threshold = middle_threshold(model)
    images = tiny.probe_images()
    scores = pytest.approx([best["score"] for (best,) in model.predict(images)], abs=1e-3)
    assert [best["score"] for (best,) in model.predict(images, batch_size=1)] == scores
    assert [best["score"] for (best,) in pipeline(model, top_k=1)(images)] == scores
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for size in (1, len(images)):
        logits = [session.run(["logits"], {"images": batch})[0] for batch in np.split(np.stack(images), 14 // size)]
        assert np.exp(np.concatenate(logits).max(axis=1)).tolist() == scores


def test_int8_reaches_the_weights_that_both_passes_share(tmp_path):
    export_onnx(model := tiny.teach(new_model(second_pass_threshold=0.9)), tmp_path / "model.onnx", int8=True)
    graph = onnx.load(tmp_path / "model.onnx").graph
    branch = next(one.g for one in graph.node[-1].attribute if one.name == "then_branch")
    for nodes in (graph.node, branch.node):
        assert sum(node.op_type == "MatMulInteger" for node in nodes) >= 6 * tiny.VISION["num_hidden_layers"]
    found = ExportedModel(tmp_path / "model.onnx").predict(tiny.probe_images()[:5])
    assert [best["label"] for (best,) in found] == model.class_names


def test_it_is_saved_whole_and_learns_on_as_if_it_had_not_been(tmp_path):
    model = tiny.teach(new_model())
    model.save_pretrained(tmp_path / "whole")
    model.save_pretrained(tmp_path / "small", inference_only=True)
    for name, compact in [("small", False), ("whole", True)]:
        copy = ContinualModel.from_pretrained(tiny.make_base("vit"), tmp_path / name, compact=compact)
        assert copy.predictor.threshold == model.predictor.threshold
        torch.testing.assert_close(tiny.probe(copy).exp(), tiny.probe(model).exp(), atol=0.01 * compact, rtol=0)
    loaded = ContinualModel.from_pretrained(tiny.make_base("vit"), tmp_path / "whole")
    assert torch.equal(*(logits_at(tiny.teach(one, tiny.TASKS[2:]), 0) for one in (model, loaded)))


def test_earlier_classes_follow_the_glances_own_drift():
    model = tiny.teach(new_model(), tiny.TASKS[:1])
    stayed = model.state.classifier.glance.main.class_means()
    followed = tiny.teach(model, tiny.TASKS[1:2]).state.classifier.glance.main.class_means()[:3]
    pixel_values = model.preprocess(tiny.task_for(model, tiny.TASKS[0])["image"])
    true = F.normalize(model.predictor.first_pass(pixel_values).queries).unflatten(0, (3, 16)).mean(dim=1)
    assert torch.dist(followed, true) < torch.dist(stayed, true)


def test_a_glance_that_cannot_count_is_not_taken(model, monkeypatch, tmp_path):
    monkeypatch.delattr(type(model.method.backbone.image), "shrunk")
    assert logits_at(model, 1)[:5].argmax(dim=1).tolist() == list(range(5))
    export_onnx(model, tmp_path / "model.onnx")
    assert "If" not in {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}


def test_the_model_card_names_the_glance(folder):
    assert "at 16 px, after a glance at 8 px" in (folder / "README.md").read_text()


def test_edits_reach_the_glance(model):
    before = logits_at(model, 0)
    examples = tiny.pictures("owl")
    model.add_examples([(image, "owl") for image in examples])
    assert model.predict(tiny.pictures("owl", 1, seed=3))[0][0]["label"] == "owl"
    model.forget(examples)
    torch.testing.assert_close(logits_at(model, 0).exp(), before.exp(), atol=0.01, rtol=0)
    model.add_examples([(image, "ant") for image in tiny.pictures("ant", seed=4)])
    model.retire_class("bee")
    model.undo_task()
    assert model.class_names == ["ant", "cat"]
    assert accuracy_at(model, 0) == 1


def test_combined_and_moved_models_glance():
    sites = [tiny.teach(new_model(), [names]) for names in tiny.TASKS[:2]]
    images = list(tiny.dataset([*tiny.TASKS[0], *tiny.TASKS[1]], 10, seed=2)["image"])
    combined = combine(sites, images)
    moved = combined.move_to(fine_base(), images, processor=tiny.make_processor())
    for model in (combined, moved):
        assert model.state.classifier.glance.main.counts().tolist() == [16] * 5
        assert accuracy_at(model, 0) == accuracy_at(model, 1) == 1


def test_a_second_evaluation_encodes_nothing(model):
    model.config.second_pass_threshold = 0.9999  # so that both looks are taken
    trainer = tiny.trainer_for(model)
    data = tiny.dataset(model.class_names, seed=5)
    with model.method.backbone.recording_features() as passes:
        trainer.evaluate(data)
        count = len(passes)
        trainer.evaluate(data)
    assert count == len(passes) == 4


def test_it_calibrates_and_explains(model):
    model.calibrate(tiny.dataset(model.class_names, 20, seed=5), max_error=0.2)
    assert not model.needs_calibrating
    model.config.second_pass_threshold = 0
    assert model.needs_calibrating
    assert explain(model, tiny.pictures("ant", 1, seed=5)[0]).info["label"] == "ant"


@pytest.mark.parametrize(
    ("whole", "glance", "expected"), [(0, 0, 0.86), (0, 180, 0.926), (50, 260, 1), (300, 310, 0.6), (9, 0, 0.6)]
)
def test_the_more_errors_a_second_look_mends_the_more_images_get_one(whole, glance, expected):
    def with_errors(classifier, errors):
        evidence = F.pad(scales.no_evidence(), (0, 0, 0, 1))
        evidence[0, scales._IMAGES] = 1000
        evidence[0, scales._OUTCOME.start] = 1000 - errors
        return replace(classifier, evidence=Lazy.of(evidence))

    empty = get_continual_model(fine_base(), ContinualLoraConfig(), tiny.make_processor()).state.classifier
    classifier = replace(with_errors(empty, whole), glance=with_errors(empty.glance, glance))
    assert classifier.glance_threshold == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("count", [2, 4, 20])
def test_classes_that_differ_only_in_fine_detail_are_told_apart(count):
    checker = 30 * (-1) ** np.indices((tiny.SIZE, tiny.SIZE)).sum(axis=0)[..., None]

    def examples(count, seed):
        plain, ground = np.split(np.stack(tiny.pictures("ant", 2 * count, seed)), 2)
        checked = (ground + checker).clip(0, 255).astype(np.uint8)
        return [*((image, "plain") for image in plain), *((image, "checked") for image in checked)]

    model = new_model()
    tiny.trainer_for(model).train_task(examples(count, seed=0))
    images, labels = zip(*examples(50, seed=1), strict=True)
    assert (
        np.mean([best["label"] == label for (best,), label in zip(model.predict(images), labels, strict=True)]) > 0.95
    )


def test_a_move_leaves_the_glance_off():
    model = tiny.teach(tiny.make_model("lora", fine_base(), glance_size=0), tiny.TASKS[:1], epochs=1)
    images = list(tiny.dataset(model.class_names, seed=2)["image"])
    assert model.move_to(fine_base(), images, processor=tiny.make_processor()).config.glance_size == 0
