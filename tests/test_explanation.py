import json

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close
from transformers import AutoModel

from continual_prompts.cli import main
from continual_prompts.methods.registry import METHODS
from continual_prompts.serving.grad_cam import GAP, PANEL, grad_cams

from . import tiny


def test_plain_clips_map_is_grad_cam_on_the_stock_model():
    clip = tiny.make_base("clip")
    model = tiny.teach(tiny.make_model("protps", clip))
    pixels, seen = model.preprocess(tiny.pictures("dog", 1)), []
    maps = grad_cams(model, pixels, model.class_names.index("dog"))

    clip.vision_model.encoder.layers[-1].layer_norm1.register_forward_hook(lambda *call: seen.append(call[-1]))
    output = clip(pixel_values=pixels, **tiny.tokenizer()(["a photo of a dog."], return_tensors="pt"))
    (gradient,) = torch.autograd.grad(F.cosine_similarity(output.image_embeds, output.text_embeds), seen)
    expected = (seen[0][0, 1:] * gradient[0, 1:].mean(dim=0)).sum(dim=1).relu().view(4, 4)
    assert list(maps) == ["model", "learned prompt", "plain CLIP"] and expected.max() > 0
    assert_close(maps["plain CLIP"] / expected.max(), expected / expected.max(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_has_a_map_that_depends_on_the_class(method):
    model = tiny.teach(tiny.make_model(method), tiny.TASKS[:1])
    first, second = (grad_cams(model, model.preprocess(tiny.probe_images()[:1]), one)["model"] for one in (0, 1))
    assert first.shape == (4, 4) and first.isfinite().all() and not torch.equal(first, second)


def test_the_command(base_folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.teach(tiny.make_model(base=AutoModel.from_pretrained(base_folders["vit"]))).save_pretrained("model")
    tiny.pictures("dog", 1)[0].save("photo.png")
    assert main(["explain", "model", "photo.png", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["label"] == "dog"
    with Image.open("photo-explained.png") as picture:
        assert picture.width == 2 * PANEL + GAP
    for flags, message in [
        (["--label", "dgo"], "Did you mean 'dog'"),
        (["--output", "photo.png"], "other than the image"),
    ]:
        assert main(["explain", "model", "photo.png", *flags]) == 1 and message in capsys.readouterr().err
