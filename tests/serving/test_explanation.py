import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch.testing import assert_close
from transformers import AutoModel

from continual_prompts import AutoContinualModel
from continual_prompts.cli import main
from continual_prompts.methods.registry import METHODS
from continual_prompts.serving.explanation import explain, grad_cams, spelled_for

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
    model = tiny.teach(tiny.first_task_model(method), tiny.TASKS[:1])
    first, second = (grad_cams(model, model.preprocess(tiny.probe_images()[:1]), one)["model"] for one in (0, 1))
    with torch.inference_mode():
        assert_close(grad_cams(model, model.preprocess(tiny.probe_images()[:1]), 0)["model"], first)
    assert first.shape == (4, 4) and first.isfinite().all() and not torch.equal(first, second)


@pytest.fixture(scope="module")
def folder(base_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("explain")
    tiny.teach(tiny.first_task_model(base=AutoModel.from_pretrained(base_folders["vit"]))).save_pretrained(
        folder / "model"
    )
    tiny.pictures("dog", 1)[0].save(folder / "photo.png")
    return folder


@pytest.fixture
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_the_command(inside, capsys):
    assert main(["explain", "model", "photo.png", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["label"] == "dog"
    with Image.open("photo-explained.png") as picture:
        assert picture.tobytes() == explain(AutoContinualModel.from_pretrained("model"), "photo.png").tobytes()
    for flags, message in [
        (["--label", "dgo"], "Did you mean 'dog'"),
        (["--output", "photo.png"], "other than the image"),
    ]:
        assert main(["explain", "model", "photo.png", *flags]) == 1 and message in capsys.readouterr().err


@pytest.fixture
def figures(monkeypatch):
    """Those that get drawn."""
    drawn, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *call, **options: drawn.append(call[0]) or savefig(*call, **options))
    return drawn


@pytest.mark.parametrize("rank", [1, 3])
def test_the_picture_names_the_class_and_its_score(rank, inside, figures):
    (ranking,) = AutoContinualModel.from_pretrained("model").predict(["photo.png"], top_k=5)
    label = ranking[rank - 1]["label"]
    note = f"score {ranking[rank - 1]['score']:.1%}, rank {rank} of 5"
    assert main(["explain", "model", "photo.png", "--label", label, "--output", "named.png"]) == 0
    with Image.open("named.png") as picture:
        assert picture.text == {"Title": label, "Description": note}
        assert min(picture.crop((0, 0, picture.width, 30)).tobytes()) < 50  # the title has ink
    (figure,) = figures
    assert figure.texts[0].get_text() == f"{label}\n{note}"
    other = ranking[rank == 1]
    runner_up = f"runner-up: {other['label']} ({other['score']:.1%})"
    *panels, legend = figure.axes
    assert [(axes.get_xlabel(), len(axes.images)) for axes in panels] == [("image", 1), ("model", 2), (runner_up, 2)]
    assert [tick.get_text() for tick in legend.get_yticklabels()] == ["none", "most"]


def test_the_call_takes_an_open_file_and_lays_the_map_over_the_image(inside, figures):
    model = AutoContinualModel.from_pretrained("model")
    with Path("photo.png").open("rb") as file:
        picture = explain(model, file)
    ((best, second),) = model.predict(["photo.png"], top_k=2)
    assert (
        picture.info.items() >= {"label": best["label"], "score": best["score"], "runner_up": second["label"]}.items()
    )
    expected = grad_cams(model, model.preprocess(["photo.png"]), model.class_names.index("dog"))["model"]
    photo, heat = figures[0].axes[1].images
    assert_close(torch.tensor(heat.get_array().data), expected / expected.max())
    assert (heat.get_extent(), heat.origin) == (photo.get_extent(), photo.origin)


@pytest.mark.parametrize(
    "name",
    ["W" * 255, "great crested grebe " * 12, "鷺" * 255, r"$\frac$ and $x"],
    ids=["word", "words", "kanji", "tex"],
)
def test_a_long_or_odd_name_is_wrapped_and_not_cut(name, inside):
    model = AutoContinualModel.from_pretrained("model")
    model.rename_class("dog", name)
    picture = explain(model, "photo.png")
    left, top, right, _ = ImageOps.invert(picture).getbbox()
    assert left > 0 and top > 0 and right < picture.width < 1400
    model.rename_class(name, name[:-2] + "xy")
    assert explain(model, "photo.png").tobytes() != picture.tobytes()


def test_letters_that_a_font_lacks_are_given_as_numbers_and_not_as_boxes():
    fonts = ["DejaVu Sans"]
    assert spelled_for("grey heron, 2 < 3, цапля", fonts) == "grey heron, 2 < 3, цапля"
    assert spelled_for("a 鷺\u202e", fonts).startswith("a <U+9DFA><U+202E> (letters that could not be drawn")
