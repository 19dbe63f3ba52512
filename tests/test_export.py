import json

import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from continual_prompts import export_onnx
from continual_prompts.cli import main

from . import tiny


def check(model, path):
    session, pixels = onnxruntime.InferenceSession(path), model.preprocess(tiny.probe_images())
    for rows in (slice(0, 1), slice(-1, None), slice(None)):
        (logits,) = session.run(["logits"], {"pixel_values": pixels[rows].numpy()})
        assert_close(torch.from_numpy(logits), tiny.probe(model)[rows], atol=1e-3, rtol=0)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == model.class_names
    assert json.loads(metadata["preprocessing"])["size"] == tiny.SIZE
    assert b"continual_prompts/" not in path.read_bytes()


@pytest.mark.parametrize(
    ("method", "kind", "settings"),
    [
        ("rainbow", "clip", {"classifier": "paper"}),
        ("rainbow", "vit", {"classifier": "statistics"}),
        ("simplecil", "vit", {"classifier": "gaussian", "priors": "empirical"}),
        ("simplecil", "vit", {}),
        ("ranpac", "vit", {}),
    ],
)
def test_onnxruntime_gives_our_logits(method, kind, settings, tmp_path):
    model = tiny.teach(tiny.make_model(method, tiny.make_base(kind), **settings), [*tiny.TASKS[:2], ["cat", "Möwe"]])
    model.retire_class("bee")
    export_onnx(model, tmp_path / "model.onnx")
    check(model, tmp_path / "model.onnx")


def test_only_unsure_images_get_the_second_opinion(tmp_path):
    model = tiny.teach(tiny.make_model("rainbow", tiny.make_base("dinov2")))
    _, logits = model.predictor.first_pass(model.preprocess(tiny.probe_images()))
    model.config.second_pass_threshold = logits[[0, -1]].softmax(dim=1).amax(dim=1).mean().item()
    unsure = model.predictor.is_unsure(logits)
    assert unsure[0] != unsure[-1]
    export_onnx(model, tmp_path / "model.onnx")
    check(model, tmp_path / "model.onnx")


def test_what_cannot_be_exported_is_refused(tmp_path, capsys):
    with pytest.raises(ValueError, match="protps cannot be exported to ONNX"):
        export_onnx(tiny.make_model("protps"), tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="no classes"):
        export_onnx(tiny.make_model(), tmp_path / "model.onnx")
    assert main(["export", "wildlife", "heron.jpg"]) == 1 and "must end in .onnx" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
