"""Each export takes seconds, so each checks as much as it can."""

import json
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

from continual_prompts import export_onnx
from continual_prompts.cli import main
from continual_prompts.serving.onnx_framing import Framing

from . import tiny

SHAPES = [(16, 16), (9, 12), (1, 40), (17, 18), (61, 40), (43, 150)]  # height and width


def shallow_base(kind):
    """An export's time goes with the layers."""
    config = tiny.base_config(kind)
    getattr(config, "vision_config", config).num_hidden_layers = 1
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config).eval()


def check(model, path):
    session, pixels = onnxruntime.InferenceSession(path), model.preprocess(tiny.probe_images())
    for rows in (slice(0, 1), slice(-1, None), slice(None)):
        (logits,) = session.run(["logits"], {"pixel_values": pixels[rows].numpy()})
        assert_close(torch.from_numpy(logits), tiny.probe(model)[rows], atol=1e-3, rtol=0)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == model.class_names
    settings = json.loads(metadata["preprocessing"])
    levels = np.asarray(tiny.probe_images()[0])
    assert np.allclose((levels - settings["mean"]) / settings["std"], pixels[0].permute(1, 2, 0), atol=1e-5)
    assert "scale 0 to 255" in metadata["input"] and b"continual_prompts/" not in path.read_bytes()
    return session


@pytest.mark.parametrize(
    ("method", "kind", "settings"),
    [
        ("rainbow", "clip", {"classifier": "paper"}),
        ("simplecil", "vit", {"classifier": "statistics"}),
        ("ranpac", "vit", {}),
    ],
)
def test_onnxruntime_gives_our_logits(method, kind, settings, tmp_path):
    model = tiny.teach(tiny.make_model(method, shallow_base(kind), **settings), [*tiny.TASKS[:2], ["cat", "Möwe"]])
    model.retire_class("bee")
    export_onnx(model, tmp_path / "model.onnx")
    assert [output.name for output in check(model, tmp_path / "model.onnx").get_outputs()] == ["logits"]


def test_only_unsure_images_take_a_second_pass_and_a_calibrated_file_says_what_is_accepted(tmp_path):
    model, path = tiny.teach(tiny.make_model("rainbow", shallow_base("dinov2"))), tmp_path / "model.onnx"
    pixels = model.preprocess(tiny.probe_images())
    scores = model.predictor.first_pass(pixels)[1].softmax(dim=1).amax(dim=1)
    model.config.second_pass_threshold = scores[[0, -1]].mean().item()
    tiny.trainer_for(model).calibrate(tiny.dataset(model.class_names, 10, seed=5), max_error=0.2)
    export_onnx(model, path)
    (accepted,) = check(model, path).run(["accepted"], {"pixel_values": pixels.numpy()})
    assert accepted.tolist() == [best["label"] is not None for (best,) in model.predict(tiny.probe_images())]
    assert set(accepted) == {True, False}

    def passes(row):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / f"profile-{row}")
        session = onnxruntime.InferenceSession(path, options)
        session.run(None, {"pixel_values": pixels[[row]].numpy()})
        events = json.loads((tmp_path / session.end_profiling()).read_text())
        return Counter(event["args"].get("op_name") for event in events)["Conv"]  # the patch embedding

    assert [passes(row) for row in sorted([0, -1], key=lambda row: scores[row])] == [2, 1]


def test_a_file_that_preprocesses_takes_images_of_any_size(tmp_path):
    shallow_base("vit").save_pretrained(tmp_path / "base")
    base = transformers.AutoModel.from_pretrained(tmp_path / "base")
    model = tiny.teach(tiny.make_model("simplecil", base, classifier="gaussian", priors="empirical"))
    model.save_pretrained(tmp_path / "model")
    assert main(["export", str(tmp_path / "model"), str(tmp_path / "model.onnx"), "--preprocess"]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for (height, width), count in zip(SHAPES, [1, 2, 1, 3, 1, 5], strict=True):
        images = [image.resize((width, height)) for image in tiny.probe_images()[-count:]]
        (logits,) = session.run(None, {"images": np.stack(images)})
        assert_close(torch.from_numpy(logits), model(model.preprocess(images)).logits, atol=0.02, rtol=1e-2)


def test_int8_rounds_the_layers_and_keeps_the_answers(tmp_path):
    model, path = tiny.teach(tiny.make_model("simplecil", shallow_base("vit"))), tmp_path / "model.onnx"
    assert export_onnx(model, path, int8=True) > 0
    session = onnxruntime.InferenceSession(path)
    pixel_values = model.preprocess(tiny.probe_images()).numpy()
    logits = np.concatenate([session.run(None, {"pixel_values": image[None]})[0] for image in pixel_values])
    with pytest.raises(Exception, match="Expected: 1"):  # or an answer would depend on its batch
        session.run(None, {"pixel_values": pixel_values})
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
        export_onnx(tiny.make_model(), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="filter, NEAREST"):
        Framing(replace(tiny.make_model().preprocessing, resample=0))
    assert main(["export", "wildlife", "heron.jpg"]) == 1 and "must end in .onnx" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
