"""SigLIP's text tower, and classes that are known by name."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModel

from continual_prompts import AutoContinualModel
from continual_prompts.backbones import text as text_module
from continual_prompts.classifiers.gaussian import Gaussians
from continual_prompts.classifiers.moments import Moments
from continual_prompts.classifiers.names import Names
from continual_prompts.cli import main

from .. import tiny
from ..methods.test_text import stock_image, stock_text

NAMES = ["ant", "maple tree", "x", "a rather long name"]


def siglip_text(siglip, text, prompt=None):
    """The feature of `text`, behind `prompt` [length, width], which takes the place of as many dummy letters."""
    prompt = torch.empty(0, 24) if prompt is None else prompt
    tokens = tiny.siglip_tokenizer()("x" * len(prompt) + text, padding="max_length", return_tensors="pt")
    with siglip.text_model.embeddings.token_embedding.register_forward_hook(
        lambda table, ids, rows: torch.cat([prompt[None], rows[:, len(prompt) :]], dim=1)
    ):
        return siglip.text_model(tokens.input_ids).pooler_output[0]


def on_siglip(method="protps", **settings):
    return tiny.first_task_model(method, tiny.make_base("siglip"), **settings)


@pytest.mark.parametrize("chunk", [2048, 128])
def test_siglips_texts_are_exact_in_values_and_gradients(chunk, monkeypatch):
    monkeypatch.setattr(text_module, "CHUNK_TOKENS", chunk)
    siglip, prompts = tiny.make_base("siglip"), torch.randn(3, 4, 24, requires_grad=True)
    encoder = on_siglip().method.backbone.text
    ours = encoder.all_pairs(prompts, [encoder.tokenize(name.upper()) for name in NAMES])
    expected = torch.stack([torch.stack([siglip_text(siglip, name, prompt) for name in NAMES]) for prompt in prompts])
    assert_close(ours, expected)
    direction = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(one, prompts, direction) for one in (ours, expected)), atol=1e-5, rtol=1e-4)


def test_protps_on_siglip_bounds_the_texts_for_an_image(monkeypatch):
    model, counts = on_siglip(classifier="paper", text_candidates=2), []
    encoder, pairs = model.method.backbone.text, model.method.backbone.text.pairs
    monkeypatch.setattr(encoder, "pairs", lambda prompts, names: counts.append(len(names)) or pairs(prompts, names))
    tiny.teach(model, tiny.TASKS, batch_size=6)
    assert set(counts) == {6 * 2}
    pixels = model.preprocess(tiny.probe_images())
    logits = model.method.classify(pixels)
    assert counts[-1] == 2 * len(pixels)

    siglip = tiny.make_base("siglip")
    feature = siglip.vision_model(pixels[:1]).pooler_output
    strengths, best = F.cosine_similarity(feature, model.method.stacked("prototypes")).topk(2)
    prompt = strengths[0] * model.method.stacked("prompts")[best[0]]
    texts = torch.stack([siglip_text(siglip, f"{model.class_names[index]}.", prompt) for index in best])
    assert_close(logits["text"][0, best], siglip.logit_scale.exp() * F.cosine_similarity(feature, texts))
    assert logits["text"][0].argmax() in best


def test_attriclip_refuses_siglip_when_it_is_wrapped():
    with pytest.raises(ValueError, match="only a CLIPModel"):
        on_siglip("attriclip")


@pytest.mark.parametrize("method", ["protps", "zero-shot"])
def test_names_alone_give_stock_clips_answers(method):
    clip = tiny.make_base("clip")
    model = tiny.first_task_model(method, clip)
    model.add_classes(NAMES[:1])
    model.add_classes(NAMES[1:])
    texts = torch.stack([stock_text(clip, f"a photo of a {name}.") for name in NAMES])
    features = stock_image(clip, model.preprocess(tiny.probe_images()))
    expected = clip.logit_scale.exp() * F.cosine_similarity(features[:, None], texts, dim=-1)
    assert_close(tiny.probe(model).softmax(dim=1), expected.softmax(dim=1))


def test_zero_shot_is_stock_siglip():
    siglip, model = tiny.make_base("siglip"), on_siglip("zero-shot")
    model.add_classes(NAMES)
    sentences = [f"a photo of a {name}." for name in NAMES]
    tokens = tiny.siglip_tokenizer()(sentences, padding="max_length", return_tensors="pt")
    stock = siglip(tokens.input_ids, model.preprocess(tiny.probe_images())).logits_per_image
    assert_close(tiny.probe(model), stock - siglip.logit_bias)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
@pytest.mark.parametrize("method", ["protps", "zero-shot"])
def test_images_sharpen_named_classes_through_saving_and_edits(kind, method, tmp_path):
    base = tiny.save_base(kind, tmp_path / "base")
    assert main(["add-classes", str(tmp_path / "created"), "ant", "--base", base, "--method", method]) == 0
    assert AutoContinualModel.from_pretrained(tmp_path / "created").config.classifier == "gaussian"
    model = tiny.first_task_model(method, AutoModel.from_pretrained(base), classifier="gaussian")
    model.add_classes(["ant", "bee", "cat", "yak"], "names")
    by_name = tiny.probe(model)
    trainer, test = tiny.trainer_for(model), tiny.dataset(tiny.TASKS[0], seed=1)
    assert trainer.evaluate(test).accuracy < 0.7  # the towers are random
    assert trainer.train_task(tiny.dataset(tiny.TASKS[0])).steps == 0
    assert trainer.evaluate(test).accuracy > 0.9

    model.save_pretrained(tmp_path / "model")
    loaded = AutoContinualModel.from_pretrained(tmp_path / "model")
    assert torch.equal(tiny.probe(loaded), tiny.probe(model))
    loaded.undo_task()
    assert torch.equal(tiny.probe(loaded), by_name)
    model.rename_class("yak", "ant")
    model.retire_class("bee")
    assert model.class_names == ["ant", "cat"] and tiny.trainer_for(model).evaluate(test).accuracy > 0.9


def test_names_join_a_model_that_was_taught():
    model = tiny.teach(tiny.make_model("protps"))
    model.add_classes(["yak"])
    assert tiny.trainer_for(model).evaluate(tiny.dataset(model.class_names[:-1], seed=1)).accuracy > 0.8
    pixels = model.preprocess(tiny.probe_images())
    assert_close(torch.cat([model(one[None]).logits for one in pixels]), model(pixels).logits, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("images", [1, 8])
def test_a_class_without_images_keeps_its_answers_beside_classes_with_them(seed, images):
    generator = torch.Generator().manual_seed(seed)
    centres = F.normalize(torch.randn(6, 64, generator=generator))
    labels = torch.arange(6).repeat(images + 20)
    features = F.normalize(centres[labels] + 0.08 * torch.randn(len(labels), 64, generator=generator))
    is_taught = (torch.arange(len(labels)) < 6 * images) & (labels < 3)
    moments = Moments.of(features[is_taught], labels[is_taught], 6)
    gaussians = Gaussians.solve(moments)
    assert_close(gaussians.class_means()[:3], moments.means[:3])
    logits = Names.of(30 * centres, torch.arange(6), gaussians).logits(features, gaussians.judge(features)[0])
    assert torch.equal(logits.argmax(dim=1), labels)


@pytest.mark.parametrize("seed", range(5))
def test_good_names_mend_the_answers_of_one_image_a_class_however_often_they_are_added(seed):
    generator = torch.Generator().manual_seed(seed)
    centres = F.normalize(torch.randn(10, 64, generator=generator))
    labels = torch.arange(10).repeat(30)
    features = F.normalize(centres[labels] + 0.25 * torch.randn(len(labels), 64, generator=generator))
    gaussians = Gaussians.solve(Moments.of(features[:10], labels[:10], 10))
    by_images = gaussians.judge(features)[0]
    logits = Names.of(30 * centres, torch.arange(10), gaussians).logits(features, by_images)
    assert (logits.argmax(dim=1) == labels).sum() > (by_images.argmax(dim=1) == labels).sum() + 30
    owners = torch.tensor([*range(10), 3, 3, 7])
    assert_close(Names.of(30 * centres[owners], owners, gaussians).logits(features, by_images), logits)


def test_a_merged_class_answers_to_both_its_names():
    model = tiny.make_model("protps")
    model.add_classes(NAMES)
    apart = tiny.probe(model)
    model.rename_class(NAMES[3], NAMES[0])
    expected = torch.cat([apart[:, [0, 3]].amax(dim=1, keepdim=True), apart[:, 1:3]], dim=1)
    assert_close(tiny.probe(model), expected.log_softmax(dim=1))


def test_a_folder_that_respells_a_named_class_is_refused():
    model = tiny.make_model("protps")
    model.add_classes(["barn owl"])
    with pytest.raises(ValueError, match="'barn owl' and 'barn_owl' read the same"):
        tiny.teach(model, [["barn_owl", "bee"]])
    model.rename_class("barn owl", "barn_owl")
    assert tiny.teach(model, [["barn_owl", "bee"]]).class_names == ["barn_owl", "bee"]


@pytest.mark.parametrize(
    ("method", "settings", "names", "message"),
    [
        ("rainbow", {}, ["yak"], "a base that reads text"),
        ("coop", {}, ["yak"], "protps and zero-shot can"),
        ("protps", {"classifier": "paper"}, ["yak"], 'classifier="gaussian"'),
        ("protps", {"classifier": "statistics"}, ["yak"], 'classifier="gaussian"'),
        ("protps", {"lora_rank": 2}, ["yak"], "lora_rank=0"),
        ("protps", {}, "yak", "list of names"),
        ("protps", {}, [3], "list of names"),
        ("protps", {}, [], "no names"),
        ("protps", {}, ["yak", "Yak"], "differ only in case"),
        ("protps", {}, ["barn owl", "barn-owl"], "read the same"),
        ("protps", {}, ["z" * 80], "tokens"),
    ],
)
def test_what_cannot_be_named_is_refused(method, settings, names, message):
    model = tiny.first_task_model(method, **settings)
    with pytest.raises((ValueError, TypeError), match=message):
        model.add_classes(names)
    assert model.task_names == []


def test_the_command_creates_extends_and_refuses(base_folders, tmp_path, capsys):
    folder = str(tmp_path / "model")
    assert main(["add-classes", folder, "ant", "--base", base_folders["vit"]]) == 1
    assert "needs a CLIPModel or a SiglipModel" in capsys.readouterr().err and not (tmp_path / "model").exists()
    assert main(["add-classes", folder, "ant", "barn owl", "--base", base_folders["clip"]]) == 0
    assert main(["learn", folder, str(tiny.write_folder(tmp_path / "photos", ["ant", "bee"]))]) == 0
    capsys.readouterr()
    assert main(["add-classes", folder, "ant", "cat", "--format", "json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document == {"class_names": ["ant", "barn owl", "bee", "cat"], "task_names": ["task-1", "task-2", "task-3"]}
