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
def test_a_feature_is_the_bases_own_with_a_centre_details_and_a_layout(kind, size):
    base = tiny.make_base(kind)
    model = tiny.make_model("lora", base, image_size=size)
    pixels = model.preprocess(tiny.probe_images()[:3])
    outputs = []
    for layer in model.method.backbone.image.layers[:2]:
        layer.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    own = model.method.backbone.image(pixels)
    edge = size // 4
    middle, upper = (F.layer_norm(hidden[:, -(edge**2) :], (24,)).mT for hidden in outputs)
    layout = F.adaptive_avg_pool3d(middle.unflatten(2, (edge, edge))[:, None], (12, min(8, edge), min(8, edge)))
    window = torch.hann_window(2 * edge)[1::2]
    weights = window.outer(window).flatten()
    details = (upper.relu() * weights ** (1 / 3)).norm(p=3, dim=2)

    parts = model.predictor.queries(pixels).split(model.method.feature_parts, dim=1)
    expected = (own, middle @ weights, details, layout.movedim(2, -1))
    assert_close(parts, tuple(F.normalize(one.flatten(1)) for one in expected), atol=1e-5, rtol=0)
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
