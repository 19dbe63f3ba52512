import json

import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageFont, ImageOps
from torch.testing import assert_close
from transformers import AutoModel

from continual_prompts import AutoContinualModel
from continual_prompts.cli import main
from continual_prompts.methods.registry import METHODS
from continual_prompts.serving.explanation import GAP, MARGIN, PANEL, grad_cams, lettered, spelled_for

from .. import tiny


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


@pytest.fixture(scope="module")
def folder(base_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    tiny.teach(tiny.make_model(base=AutoModel.from_pretrained(base_folders["vit"]))).save_pretrained(folder / "model")
    tiny.pictures("dog", 1)[0].save(folder / "photo.png")
    return folder


@pytest.fixture
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_the_command(inside, capsys):
    assert main(["explain", "model", "photo.png", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["label"] == "dog"
    with Image.open("photo-explained.png") as picture:
        assert picture.width == 2 * PANEL + GAP
    for flags, message in [
        (["--label", "dgo"], "Did you mean 'dog'"),
        (["--output", "photo.png"], "other than the image"),
    ]:
        assert main(["explain", "model", "photo.png", *flags]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize("rank", [1, 3])
def test_the_picture_names_the_class_and_its_score(rank, inside):
    (ranking,) = AutoContinualModel.from_pretrained("model").predict(["photo.png"], top_k=5)
    label = ranking[rank - 1]["label"]
    note = f"score {ranking[rank - 1]['score']:.1%}, rank {rank} of 5"
    assert main(["explain", "model", "photo.png", "--label", label, "--output", "named.png"]) == 0
    with Image.open("named.png") as picture:
        assert picture.text == {"Title": label, "Description": note}
        for strip in (lettered(label, picture.width, 22), lettered(note, picture.width, 17)):
            assert min(strip.tobytes()) < 50  # it has ink
            assert strip.tobytes() in picture.tobytes()


@pytest.mark.parametrize("name", ["W" * 255, "great crested grebe " * 12, "鷺" * 255], ids=["word", "words", "kanji"])
def test_a_long_name_is_wrapped_and_not_cut(name):
    strip = lettered(name, 680, 22)
    left, _, right, _ = ImageOps.invert(strip).getbbox()
    assert left >= MARGIN - 2 and right <= 680 - MARGIN + 2
    assert lettered(name[:-2] + "xy", 680, 22).tobytes() != strip.tobytes()


def test_letters_that_a_font_lacks_are_given_as_numbers_and_not_as_boxes():
    font = ImageFont.load_default(22)
    assert spelled_for("grey heron, 2 < 3", font) == "grey heron, 2 < 3"
    assert spelled_for("a 鷺\u202e", font).startswith("a <U+9DFA><U+202E> (letters that could not be drawn")
