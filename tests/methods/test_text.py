"""CLIP's text tower, ProTPS and zero-shot CLIP, against stock CLIP with one padded sequence for each text."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModel

from continual_prompts import AutoContinualModel, ProTPSConfig, get_continual_model
from continual_prompts.backbones import text as text_module
from continual_prompts.methods.text_prompts import readable

from .. import tiny

NAMES = ["ant", "maple tree", "x", "a rather long name", "bee"]


def stock_text(clip, text, prompt=None):
    """The feature of `text`, behind `prompt` [length, width], which takes the place of as many dummy words."""
    prompt = torch.empty(0, 16) if prompt is None else prompt
    tokens = tiny.tokenizer()("x " * len(prompt) + text, padding="max_length", return_tensors="pt")
    assert tokens.input_ids.shape == (1, 77)
    with clip.text_model.embeddings.token_embedding.register_forward_hook(
        lambda table, ids, rows: torch.cat([rows[:, :1], prompt[None], rows[:, 1 + len(prompt) :]], dim=1)
    ):
        return clip.text_projection(clip.text_model(**tokens).pooler_output)[0]


def stock_image(clip, pixels):
    return clip.visual_projection(clip.vision_model(pixels).pooler_output)


@pytest.mark.parametrize("limits", [(128, 2048), (12, 20)], ids=["whole", "chunked"])
@pytest.mark.parametrize("end_id", [2, 513])
def test_packing_is_exact_in_values_and_gradients(limits, end_id, monkeypatch):
    monkeypatch.setattr(text_module, "PACK_TOKENS", limits[0])
    monkeypatch.setattr(text_module, "CHUNK_TOKENS", limits[1])
    clip, prompts = tiny.make_base("clip"), torch.randn(3, 4, 16, requires_grad=True)
    clip.text_model.eos_token_id = end_id
    encoder = tiny.make_model("protps", clip).method.backbone.text
    names = [encoder.tokenize(name) for name in NAMES]
    packed = encoder.all_pairs(prompts, names)
    expected = torch.stack([torch.stack([stock_text(clip, name, prompt) for name in NAMES]) for prompt in prompts])
    assert_close(packed, expected)
    direction = torch.randn_like(packed)
    assert_close(*(torch.autograd.grad(one, prompts, direction) for one in (packed, expected)), atol=1e-5, rtol=1e-4)
    assert_close(encoder.pairs(prompts, names[:3]), expected[range(3), range(3)])


def test_activations_do_not_pile_up_over_many_names():
    encoder, kept = tiny.make_model("protps").method.backbone.text, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()) or tensor, lambda x: x):
        features = encoder.all_pairs(torch.randn(4, 4, 16, requires_grad=True), [encoder.tokenize("heron")] * 1000)
    assert sum(kept) < features.numel()


def test_protps_losses_follow_the_equations():
    clip = tiny.make_base("clip")
    model = tiny.teach(tiny.make_model("protps", clip, classifier="paper", contrastive_weight=0.7), tiny.TASKS[:1])
    model.begin_task(tiny.dataset(["dog", "eel"]))
    learner, scale = model.active_task.learner, clip.logit_scale.exp()
    learner.prompts.data.normal_()
    pixels, labels = model.preprocess([*tiny.pictures("dog", 1), *tiny.pictures("eel", 2)]), [0, 1, 1]
    prototypes = [*learner.prototypes, *model.method.task_tensors[0]["prototypes"]]
    expected = dict.fromkeys(["vision", "text", "contrastive"], 0)
    for feature, label in zip(stock_image(clip, pixels), labels, strict=True):
        vision = F.cosine_similarity(feature, learner.prototypes)
        prompt = vision.max() * learner.prompts[vision.argmax()]
        texts = torch.stack([stock_text(clip, f"{name}.", prompt) for name in ["dog", "eel", *tiny.TASKS[0]]])
        pairs = {(j, k): F.cosine_similarity(texts[j], prototypes[k], dim=0) for j in range(5) for k in range(5)}
        positive = pairs.pop((label, label))
        expected["vision"] -= (scale * vision).log_softmax(0)[label] / 3
        expected["text"] -= (scale * F.cosine_similarity(feature, texts)).log_softmax(0)[label] / 3
        expected["contrastive"] += 0.7 * (1 - positive + sum(pairs.values()) / len(pairs)) / 3
    assert_close(model(pixels, 3 + torch.tensor(labels)).losses, expected)


def test_prototypes_start_at_class_means_and_are_refined():
    clip = tiny.make_base("clip")
    model = tiny.make_model("protps", clip)
    means = [stock_image(clip, model.preprocess(tiny.pictures(name))).mean(dim=0) for name in tiny.TASKS[0]]
    model.begin_task(tiny.dataset(tiny.TASKS[0]))
    assert_close(F.normalize(model.active_task.learner.prototypes), F.normalize(torch.stack(means)))
    model.cancel_task()
    refined = tiny.teach(model, tiny.TASKS[:1]).method.task_tensors[0]["prototypes"]
    assert not torch.allclose(refined, F.normalize(torch.stack(means)), atol=1e-4)


def test_only_the_sampled_old_names_are_encoded(monkeypatch):
    model, seen = tiny.teach(tiny.make_model("protps", sampled_names=2)), []
    encoder, all_pairs = model.method.backbone.text, model.method.backbone.text.all_pairs
    monkeypatch.setattr(encoder, "all_pairs", lambda prompts, names: seen.append(names) or all_pairs(prompts, names))
    tiny.teach(model, tiny.TASKS[2:], epochs=4)
    assert {len(names) for names in seen[:-1]} == {2 + 2}  # the last call is for the new names' plain features
    assert len({tuple(name) for names in seen[:-1] for name in names}) > 2 + 2


def test_the_papers_classifier_averages_vision_and_text():
    clip = tiny.make_base("clip")
    model, expected = tiny.teach(tiny.make_model("protps", clip, classifier="paper")), []
    prototypes, prompts = model.method.stacked("prototypes"), model.method.stacked("prompts")
    for feature in stock_image(clip, model.preprocess(tiny.probe_images())):
        vision = F.cosine_similarity(feature, prototypes)
        texts = [stock_text(clip, f"{name}.", vision.max() * prompts[vision.argmax()]) for name in model.class_names]
        expected.append(clip.logit_scale.exp() * (vision + F.cosine_similarity(feature, torch.stack(texts))) / 2)
    assert_close(tiny.probe(model), torch.stack(expected))
    alone = tiny.trainer_for(model).evaluate(tiny.dataset(model.class_names, seed=1)).per_classifier
    assert alone.keys() == {"vision", "text"} and alone["vision"] == 1


def test_under_statistics_the_text_reweighs_only_the_best_classes():
    model = tiny.teach(tiny.make_model("protps", text_candidates=2, second_pass_threshold=0))
    first = tiny.probe(model)
    model.config.second_pass_threshold = 1
    second, rest = tiny.probe(model), first.argsort(dim=1)[:, :-2]
    assert not torch.allclose(first, second, atol=1e-2)
    assert_close(second.softmax(dim=1).gather(1, rest), first.softmax(dim=1).gather(1, rest))


@pytest.mark.parametrize("templates", ["a bad photo of a {}.", ["{}", "an {} {here}"]])
def test_zero_shot_is_stock_clip(templates):
    clip = tiny.make_base("clip")
    model = tiny.make_model("zero-shot", clip, templates=templates, class_texts={"n01440764": "tench"})
    assert tiny.trainer_for(model).train_task(tiny.dataset(["maple_tree", "n01440764"])).steps == 0
    sentences = [[one.replace("{}", text) for one in model.config.templates] for text in ("maple tree", "tench")]
    texts = torch.stack([sum(F.normalize(stock_text(clip, one), dim=0) for one in group) for group in sentences])
    features = stock_image(clip, model.preprocess(tiny.probe_images()))
    assert_close(tiny.probe(model), clip.logit_scale.exp() * F.cosine_similarity(features[:, None], texts, dim=-1))


@pytest.mark.parametrize(
    ("name", "text"),
    [("maple_tree", "maple tree"), ("MapleTree", "Maple Tree"), ("047.Blue_Jay", "Blue Jay"), ("t-shirt", "t-shirt")]
    + [(name, name) for name in ("iPhone", "3.5 inch disk", "McIntosh")],
)
def test_names_read_sensibly(name, text):
    assert readable(name) == text


@pytest.mark.parametrize("method", ["protps", "zero-shot"])
def test_a_name_that_does_not_fit_is_refused_before_any_encoding(method):
    model = tiny.first_task_model(method)
    model.method.backbone.image.register_forward_pre_hook(lambda *_: pytest.fail("an image was encoded"))
    with pytest.raises(ValueError, match=r"class 'z{80}' takes \d+ tokens"):
        tiny.teach(model, [["ant", "z" * 80]])
    assert model.class_names == []


def test_the_longest_name_that_fits_is_learned():
    assert tiny.probe(tiny.teach(tiny.make_model("protps", classifier="paper"), [["ant", "z" * 66]])).isfinite().all()


def test_a_float16_checkpoint_learns_and_reloads(tmp_path):
    tiny.save_base("clip", tmp_path / "base")
    tiny.make_base("clip").half().save_pretrained(tmp_path / "base")
    clip = AutoModel.from_pretrained(tmp_path / "base")
    model = tiny.teach(get_continual_model(clip, ProTPSConfig()))
    model.save_pretrained(tmp_path / "model")
    assert clip.dtype == torch.float16
    assert_close(tiny.probe(AutoContinualModel.from_pretrained(tmp_path / "model")), tiny.probe(model))


def test_rainbow_on_clip_learns_and_leaves_the_text_tower_alone():
    clip = tiny.make_base("clip")
    before = stock_text(clip, "a cat")
    model = tiny.teach(tiny.first_task_model("rainbow", clip))
    assert tiny.trainer_for(model).evaluate(tiny.dataset(model.class_names, seed=1)).accuracy > 0.8
    assert torch.equal(stock_text(clip, "a cat"), before)


def test_text_methods_refuse_a_model_without_text():
    with pytest.raises(ValueError, match="needs a CLIPModel or a SiglipModel, not a ViTModel"):
        tiny.make_model("protps", tiny.make_base("vit"))


def test_protps_encodes_each_image_once_unless_it_is_augmented():
    for augmentation, expected in [(None, 18), ("flip", 18 * 3)]:
        model, images = tiny.make_model("protps"), []
        model.method.backbone.image.register_forward_hook(lambda *call, images=images: images.extend(call[-1]))
        tiny.teach(model, tiny.TASKS[:1], augmentation=augmentation)
        assert len(images) == expected
