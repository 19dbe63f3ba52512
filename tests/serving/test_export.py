"""Each export takes seconds, so each checks as much as it can."""

import json
import sys
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from continual_prompts import export_onnx, pipeline
from continual_prompts.cli import main
from continual_prompts.serving.onnx_framing import Framing

from .. import tiny

SHAPES = [(16, 16), (9, 12), (1, 40), (17, 18), (61, 40), (43, 150)]  # height and width


def shallow_base(kind):
    """An export's time goes with the layers."""
    config = tiny.base_config(kind)
    getattr(config, "vision_config", config).num_hidden_layers = 1
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config).eval()


def check(model, path):
    session, images = onnxruntime.InferenceSession(path), tiny.probe_images()
    pixels = model.preprocess(images)
    name = session.get_inputs()[0].name
    inputs = {"images": np.stack(images), "pixel_values": pixels.numpy()}[name]
    labelled = [best["label"] is not None for (best,) in model.predict(images)]
    assert [output.name for output in session.get_outputs()] == ["logits", "accepted"]
    for rows in (slice(0, 1), slice(-1, None), slice(None)):
        logits, accepted = session.run(None, {name: inputs[rows]})
        assert_close(torch.from_numpy(logits), tiny.probe(model)[rows], atol=1e-3, rtol=0)
        assert accepted.tolist() == labelled[rows]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == model.class_names
    settings = json.loads(metadata["preprocessing"])
    assert np.allclose(
        (np.asarray(images[0]) - settings["mean"]) / settings["std"], pixels[0].permute(1, 2, 0), atol=1e-5
    )
    assert ("scale 0 to 255" in metadata["input"]) == (name == "pixel_values")
    assert_no_local_path(path)
    return session


def assert_no_local_path(path):
    places = [
        "continual_prompts/",
        "site-packages",
        '.py"',
        f"{sys.prefix}/",
        f"{Path(__file__).parents[2]}/",
        path.parent,
    ]
    assert [place for place in places if str(place).encode() in path.read_bytes()] == []


def promise(session):
    return json.loads(session.get_modelmeta().custom_metadata_map["max_error"])


@pytest.mark.parametrize(
    ("method", "kind", "settings"),
    [
        ("rainbow", "clip", {"classifier": "paper"}),
        ("simplecil", "vit", {"classifier": "statistics"}),
        ("ranpac", "vit", {}),
    ],
)
def test_onnxruntime_gives_our_logits(method, kind, settings, tmp_path):
    model = tiny.teach(
        tiny.first_task_model(method, shallow_base(kind), **settings), [*tiny.TASKS[:2], ["cat", "Möwe"]]
    )
    model.retire_class("bee")
    export_onnx(model, tmp_path / "model.onnx", preprocess=method != "ranpac")
    assert promise(check(model, tmp_path / "model.onnx")) is None


def test_only_unsure_images_take_a_second_pass_and_a_calibrated_file_says_what_is_accepted(tmp_path):
    model, path = tiny.teach(tiny.first_task_model("rainbow", shallow_base("dinov2"))), tmp_path / "model.onnx"
    pixels = model.preprocess(tiny.probe_images())
    scores = model.predictor.classifier.judge(model.predictor.queries(pixels))[0].softmax(dim=1).amax(dim=1)
    model.config.second_pass_threshold = scores[[0, -1]].mean().item()
    tiny.trainer_for(model).calibrate(tiny.dataset(model.class_names, 10, seed=5), max_error=0.2)
    export_onnx(model, path)
    session, images = check(model, path), np.stack(tiny.probe_images())
    assert set(session.run(["accepted"], {"images": images})[0]) == {True, False} and promise(session) == 0.2

    def passes(row):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / f"profile-{row}")
        session = onnxruntime.InferenceSession(path, options)
        session.run(None, {"images": images[[row]]})
        events = json.loads((tmp_path / session.end_profiling()).read_text())
        return Counter(event["args"].get("op_name") for event in events)["Conv"]  # the patch embedding

    assert [passes(row) for row in sorted([0, -1], key=lambda row: scores[row])] == [2, 1]


def test_far_and_unsure_images_get_no_label_after_any_change(tmp_path):
    model, path = (
        tiny.teach(tiny.make_model("simplecil", shallow_base("vit"), classifier="gaussian")),
        tmp_path / "a.onnx",
    )
    tiny.trainer_for(model).calibrate(tiny.dataset(model.class_names, 20, seed=5), max_error=0.2)
    limits, classify = model.state.acceptance, pipeline(model, top_k=1)
    images = [*tiny.probe_images(), *(Image.new("RGB", (16, 16), colour) for colour in ("black", "red", "blue"))]
    for change in (
        lambda: tiny.teach(model, [["yak"]]),
        lambda: model.add_examples(tiny.dataset(["ant"], 1, seed=7)),
        lambda: (tiny.teach(model, [["owl"]]), model.undo_task()),
    ):
        change()
        with torch.no_grad():
            logits, distances, _ = model.predictor.answer(model.preprocess(images))
        is_near = distances <= limits.distance
        expected = (is_near & (logits.softmax(dim=1).amax(dim=1) >= limits.score)).tolist()
        assert any(expected) and not is_near[-3:].any()
        reasons = [
            None if kept else "low score" if near else "far from all classes"
            for kept, near in zip(expected, is_near, strict=True)
        ]
        said = [(best.get("reason"), best["distance"]) for (best,) in model.predict(images)]
        assert said == list(zip(reasons, (pytest.approx(one, rel=1e-4) for one in distances.tolist()), strict=True))
        export_onnx(model, path, preprocess=False)  # which is quicker
        session = onnxruntime.InferenceSession(path)
        assert session.run(["accepted"], {"pixel_values": model.preprocess(images).numpy()})[0].tolist() == expected
        for answers in (model.predict(images), classify(images), classify(images, function_to_apply="none")):
            assert [best["label"] is not None for (best,) in answers] == expected
        assert promise(session) is None


def test_the_default_file_takes_images_of_any_size(tmp_path):
    shallow_base("vit").save_pretrained(tmp_path / "base")
    base = transformers.AutoModel.from_pretrained(tmp_path / "base")
    model = tiny.make_model("simplecil", base, classifier="gaussian", priors="empirical")
    model.preprocessing = replace(model.preprocessing, bgr=True)  # as MobileViT reads; the file still takes RGB
    tiny.teach(model)
    model.save_pretrained(tmp_path / "model")
    base_folder = (tmp_path / "base").rename(tmp_path / "moved")
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "model.onnx"), "--base", str(base_folder)]) == 0
    assert_no_local_path(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for (height, width), count in zip(SHAPES, [1, 2, 1, 3, 1, 5], strict=True):
        images = [image.resize((width, height)) for image in tiny.probe_images()[-count:]]
        (logits,) = session.run(["logits"], {"images": np.stack(images)})
        assert_close(torch.from_numpy(logits), model(model.preprocess(images)).logits, atol=0.02, rtol=1e-2)


def test_int8_rounds_the_layers_and_keeps_the_answers(tmp_path, caplog):
    model, path = tiny.teach(tiny.make_model("simplecil", shallow_base("vit"))), tmp_path / "model.onnx"
    tiny.trainer_for(model).calibrate(tiny.dataset(model.class_names, 20, seed=5), max_error=0.2)
    assert export_onnx(model, path, int8=True) > 0
    session = onnxruntime.InferenceSession(path)
    assert promise(session) is None and "promises no error rate: int8" in caplog.text
    assert_no_local_path(path)
    images = np.stack(tiny.probe_images())
    logits = np.concatenate([session.run(None, {"images": image[None]})[0] for image in images])
    with pytest.raises(Exception, match="Expected: 1"):  # or an answer would depend on its batch
        session.run(None, {"images": images})
    assert_close(torch.from_numpy(logits).softmax(dim=1), tiny.probe(model).softmax(dim=1), atol=0.05, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"]) == model.class_names
    kinds = Counter(node.op_type for node in onnx.load(path).graph.node)
    assert kinds["MatMulInteger"] == 8  # the layer's six products, and the other tokens' keys and values


@pytest.mark.parametrize("resample", [Image.BILINEAR, Image.BICUBIC, Image.LANCZOS])
def test_the_framing_is_pillows(resample):
    model, rng = tiny.make_model("simplecil"), np.random.default_rng(0)
    differences = []
    for shape, resize, keep_aspect, keep_long_edge in product(SHAPES, (16, 19), (True, False), (True, False)):
        settings = {"resize": resize, "keep_aspect": keep_aspect, "keep_long_edge": keep_long_edge}
        preprocessing = replace(model.preprocessing, resample=int(resample), mean=(0,) * 3, std=(1,) * 3, **settings)
        image = rng.integers(0, 256, (*shape, 3), dtype=np.uint8)
        levels = Framing(preprocessing)(torch.from_numpy(image[None]))[0].permute(1, 2, 0)
        differences.append(np.abs(levels.numpy() - np.asarray(preprocessing.frames(image)[0])))
    assert np.max(differences) <= 1 and np.mean(differences) < 0.02


def test_what_cannot_be_exported_is_refused(tmp_path, capsys):
    with pytest.raises(ValueError, match="protps cannot be exported to ONNX"):
        export_onnx(tiny.make_model("protps"), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="no classes"):
        export_onnx(tiny.first_task_model(), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="filter NEAREST"):
        Framing(replace(tiny.first_task_model().preprocessing, resample=0))
    assert main(["export", "wildlife", "heron.jpg"]) == 1 and "must end in .onnx" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
