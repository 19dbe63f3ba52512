"""Patch features and resized position embeddings, against what transformers' own hidden states give."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from .. import tiny

KINDS = ["vit", "dinov2", "deit", "registers", "dinov3", "clip", "siglip"]


@pytest.mark.parametrize("size", [16, 64])  # fewer patches than cells, and more
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_feature_is_the_bases_own_with_a_centre_and_a_layout(kind, size):
    base = tiny.make_base(kind)
    model = tiny.make_model("lora", base, image_size=size)
    pixels = model.preprocess(tiny.probe_images()[:3])
    entering = []
    for layer in model.method.backbone.image.layers:
        layer.register_forward_pre_hook(lambda module, inputs: entering.append(inputs[0]))
    own = model.method.backbone.image(pixels)
    edge = size // 4
    patches = F.layer_norm(entering[1][:, -(edge**2) :], (24,)).mT.unflatten(2, (edge, edge))
    layout = F.adaptive_avg_pool3d(patches[:, None], (12, min(8, edge), min(8, edge))).movedim(2, -1)

    entering.clear()
    model.method.backbone.image.layers[1].register_forward_hook(lambda module, inputs, output: entering.append(output))
    parts = model.predictor.queries(pixels).split(model.method.feature_parts, dim=1)
    window = torch.hann_window(2 * edge)[1::2]
    centre = F.layer_norm(entering[2][:, -(edge**2) :], (24,)).mT @ window.outer(window).flatten()
    assert_close(parts, tuple(F.normalize(one.flatten(1)) for one in (own, centre, layout)), atol=1e-5, rtol=0)
    assert_close(model.embed(tiny.probe_images()[:3]), parts[0])


@pytest.mark.parametrize("size", [8, 12, 16, 24])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_positions_are_resized_once_in_their_familys_way(kind, size, monkeypatch):
    base = tiny.make_base(kind)
    model = tiny.make_model("lora", base, image_size=size)
    pixels = model.preprocess(tiny.probe_images()[:3])
    resize = F.interpolate
    monkeypatch.delattr(F, "interpolate")
    ours = model.method.backbone.image(pixels)

    way = {"antialias": size < tiny.SIZE and kind in ("dinov2", "registers")}
    way |= {"mode": "nearest-exact", "align_corners": None} if size < tiny.SIZE and kind == "siglip" else {}
    monkeypatch.setattr(F, "interpolate", lambda *given, **named: resize(*given, **named | way), raising=False)
    options = {} if kind in ("dinov2", "registers", "dinov3") else {"interpolate_pos_encoding": True}
    output = getattr(base, "vision_model", base)(pixels, **options)
    expected = output.pooler_output if kind in ("clip", "siglip") else output.last_hidden_state[:, 0]
    assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("method", "classifier", "message"), [("l2p", "gaussian", "cannot read"), ("rainbow", "paper", "needs classifier")]
)
def test_patch_features_are_refused_where_nothing_would_read_them(method, classifier, message):
    with pytest.raises(ValueError, match=message):
        tiny.make_model(method, classifier=classifier, patch_features=True)
