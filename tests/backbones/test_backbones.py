import copy
import json
import logging
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.testing import assert_close

from continual_prompts import (
    AutoContinualModel,
    ContinualModel,
    RainbowPromptConfig,
    SimpleCILConfig,
    get_continual_model,
)
from continual_prompts.backbones import vision
from continual_prompts.backbones.backbone import Backbone, speed_up_linears
from continual_prompts.backbones.families import role_paths
from continual_prompts.backbones.loading import load_again, load_base
from continual_prompts.backbones.prompts import Prefix, prefixed
from continual_prompts.data.images.preprocessing import Preprocessing
from continual_prompts.data.passes import pixel_values
from continual_prompts.methods.registry import METHODS
from continual_prompts.methods.text_prompts import readable
from continual_prompts.serving.explanation import grad_cams

from .. import tiny
from ..loopback_hub import TOKEN

KINDS = ["vit", "deit", "dinov2", "registers", "dinov3", "clip", "siglip"]
PIXELS = torch.randn(3, 3, tiny.SIZE, tiny.SIZE, generator=torch.Generator().manual_seed(0))


def encoder_of(base):
    return Backbone(base, reads_text=False).image


def stock_features(model, pixels=PIXELS):
    if hasattr(model, "vision_model"):
        return model.vision_model(pixels, interpolate_pos_encoding=True).pooler_output
    options = {"interpolate_pos_encoding": True} if model.config.model_type in ("vit", "deit") else {}
    return model(pixels, **options).last_hidden_state[:, 0]


def random_prefix(images=3, log_gate=None):
    return Prefix(torch.randn(images, 2, 24, requires_grad=True), torch.randn(images, 2, 24), log_gate)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [16, 24])
def test_unprompted_features_are_the_stock_models(kind, size):
    base, pixels = tiny.make_base(kind), torch.randn(2, 3, size, size)
    assert_close(encoder_of(base).train()(pixels), stock_features(base, pixels))


@pytest.mark.parametrize("kind", KINDS)
def test_prefixed_attention_equals_attention_by_hand(kind):
    base = tiny.make_base(kind)
    layer, hidden, gates = encoder_of(base).layers[1], torch.randn(3, 5, 24), torch.tensor([1.0, 0.3, 0.0])
    prefix = random_prefix(log_gate=gates.log())
    query, key, value = (layer.get_submodule(role_paths(layer)[role])(hidden) for role in ("query", "key", "value"))
    options = {}
    if kind == "dinov3":  # its four patches turn, and neither its class token nor a prefix does
        cos, sin = options["position_embeddings"] = encoder_of(base).family.positions(PIXELS[..., :8, :8])
        for rows in (query, key):
            first, second = rows[:, 1:].unflatten(2, (2, 12)).chunk(2, dim=-1)
            turned = torch.cat([first, second], -1) * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
            rows[:, 1:] = turned.flatten(2)
    expected = torch.zeros(3, 5, 24)
    for image in range(3):
        for head in (slice(0, 12), slice(12, 24)):
            keys = torch.cat([prefix.key[image], key[image]])[:, head]
            values = torch.cat([prefix.value[image], value[image]])[:, head]
            weights = (query[image, :, head] @ keys.T / 12**0.5).exp() * torch.tensor([gates[image]] * 2 + [1] * 5)
            expected[image, :, head] = weights / weights.sum(dim=1, keepdim=True) @ values
    attention = layer.get_submodule(role_paths(layer)["key"].rpartition(".")[0])
    output = getattr(attention, "o_proj", None) or getattr(attention, "out_proj", torch.nn.Identity())
    with prefixed(prefix):
        assert_close(attention(hidden, **options)[0], output(expected))


@pytest.mark.parametrize("kind", ["vit", "deit", "dinov2", "registers", "clip"])
def test_the_last_layers_shortcut_changes_nothing(kind):
    encoder, prefix = encoder_of(tiny.make_base(kind)), random_prefix(log_gate=torch.tensor([0, -1, -torch.inf]))
    quick = encoder(PIXELS, {2: prefix})
    encoder.layers.append(copy.deepcopy(encoder.layers[0]))  # now layer 2 runs in full
    encoder.depth, outputs = 4, []
    encoder.layers[2].register_forward_hook(lambda layer, inputs, output: outputs.append(output))
    encoder(PIXELS, {2: prefix})
    assert outputs[0].shape[1] >= 17
    assert_close(quick, encoder.family.readout(outputs[0][:, 0]))
    assert_close(quick[2], stock_features(tiny.make_base(kind))[2])  # a closed gate is no prefix


@pytest.mark.parametrize("kind", KINDS)
def test_gradient_checkpointing_gives_the_same_gradients(kind):
    encoder, prefixes, gradients = encoder_of(tiny.make_base(kind)), {0: random_prefix(), 2: random_prefix()}, []
    for encoder.gradient_checkpointing in (False, True):
        loss = encoder(PIXELS, prefixes)[:, 0].sum()
        gradients.append(torch.autograd.grad(loss, [prefix.key for prefix in prefixes.values()]))
    assert all(gradient.any() for gradient in gradients[0])
    assert_close(*gradients)


def test_the_weights_are_shared_not_copied():
    base = tiny.make_base("vit")
    assert {p.data_ptr() for p in encoder_of(base).parameters()} <= {p.data_ptr() for p in base.parameters()}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in ("deit", "dinov3")])
def test_a_classifier_wrapper_works_and_reloads_by_name(kind, tmp_path):
    transformers.AutoModelForImageClassification.from_config(tiny.base_config(kind)).save_pretrained(tmp_path / "base")
    wrapper = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base")
    assert_close(
        encoder_of(wrapper)(PIXELS), stock_features(wrapper if kind in ("clip", "siglip") else wrapper.base_model)
    )
    model = tiny.teach(tiny.first_task_model(base=wrapper), tiny.TASKS[:1])
    model.save_pretrained(tmp_path / "model")
    assert_close(tiny.probe(AutoContinualModel.from_pretrained(tmp_path / "model")), tiny.probe(model))


@pytest.mark.parametrize("kind", KINDS)
def test_a_peft_model_keeps_its_adapter(kind, tmp_path):
    config = LoraConfig(target_modules=r".*\.(q_proj|v_proj|query|value)", init_lora_weights=False)
    adapted = get_peft_model(tiny.make_base(kind), config).eval()
    assert_close(encoder_of(adapted)(PIXELS), stock_features(adapted.get_base_model()))
    model = tiny.teach(tiny.first_task_model(base=adapted), tiny.TASKS[:1])
    model.save_pretrained(tmp_path)
    assert torch.equal(tiny.probe(ContinualModel.from_pretrained(adapted, tmp_path)), tiny.probe(model))
    with pytest.raises(ValueError, match="other weights"):
        ContinualModel.from_pretrained(tiny.make_base(kind), tmp_path)
    with pytest.raises(ValueError, match=r"ContinualModel.from_pretrained\(base"):
        AutoContinualModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(("kind", "leading"), [("deit", 2), ("registers", 3), ("dinov3", 3), ("siglip", 0)])
def test_dropping_patches_keeps_the_other_tokens_and_each_patchs_position(kind, leading, monkeypatch):
    encoder, tokens = encoder_of(tiny.make_base(kind)), []
    encoder.layers[0].register_forward_pre_hook(lambda layer, inputs: tokens.append(inputs[0]))
    whole = encoder(PIXELS)
    encoder(PIXELS, patch_dropout=0.5)
    assert tokens[1].shape[1] == leading + 8 and torch.equal(tokens[0][:, :leading], tokens[1][:, :leading])
    assert_close(encoder(PIXELS, patch_dropout=0.001), whole)  # all patches, shuffled


@pytest.mark.parametrize("kind", ["deit", "registers", "dinov3", "siglip"])
@pytest.mark.parametrize("method", [name for name in METHODS if tiny.kind_for(name) == "vit"])
def test_every_image_method_trains_and_explains_on_every_family(method, kind):
    model = tiny.teach(tiny.first_task_model(method, tiny.make_base(kind), lora_rank=2), epochs=None, steps=2)
    assert any(matrix.any() for name, matrix in model.state.loras[0].items() if name.endswith("/b"))
    assert tiny.probe(model).isfinite().all()
    maps = [grad_cams(model, model.preprocess(tiny.pictures("ant", 1)), label)["model"] for label in range(5)]
    assert maps[0].shape == (4, 4) and torch.stack(maps).any()


OTHER_ENCODERS = {
    "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1]),
    "convnext": transformers.ConvNextConfig(num_stages=1, hidden_sizes=[16], depths=[1]),
    "swin": transformers.SwinConfig(image_size=16, embed_dim=16, depths=[1], num_heads=[2], window_size=2),
}


@pytest.mark.parametrize("kind", OTHER_ENCODERS)
def test_any_other_encoder_gives_its_pooled_feature_and_reloads_by_name(kind, tmp_path):
    torch.manual_seed(0)
    transformers.AutoModelForImageClassification.from_config(OTHER_ENCODERS[kind]).save_pretrained(tmp_path / "base")
    wrapper = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base")
    assert_close(encoder_of(wrapper).train()(PIXELS), wrapper.base_model(PIXELS).pooler_output.flatten(1))
    for method, classifier in [("simplecil", "gaussian"), ("ranpac", "paper")]:
        model = tiny.teach(tiny.first_task_model(method, wrapper, classifier=classifier))
        assert tiny.trainer_for(model).evaluate(tiny.dataset(model.class_names, seed=1)).accuracy > 0.7
        model.save_pretrained(tmp_path / method)
        assert_close(tiny.probe(AutoContinualModel.from_pretrained(tmp_path / method)), tiny.probe(model))


def test_what_another_encoder_cannot_do_is_refused_when_it_is_wrapped():
    resnet = transformers.ResNetModel(OTHER_ENCODERS["resnet"])
    with pytest.raises(ValueError, match=r"ViTModel.*A ResNetModel only gives features. Use the method simplecil"):
        tiny.first_task_model("rainbow", resnet)
    with pytest.raises(ValueError, match="Set lora_rank=0"):
        tiny.make_model("ranpac", resnet, lora_rank=2)
    masking = transformers.ViTMAEModel(transformers.ViTMAEConfig(**tiny.VISION, intermediate_size=48))
    with pytest.raises(ValueError, match="its features are random"):
        tiny.make_model("simplecil", masking)
    text = transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9))
    with pytest.raises(ValueError, match="BertModel is not supported"):
        get_continual_model(text, SimpleCILConfig())


def test_the_fingerprint_notices_other_batch_statistics():
    resnet = transformers.ResNetModel(OTHER_ENCODERS["resnet"])
    before = fingerprint(resnet)
    resnet.train()(PIXELS)
    assert not before.matches(fingerprint(resnet))


def test_dinov3_loads_without_torchvision(tmp_path):
    tiny.make_base("dinov3").save_pretrained(tmp_path)
    settings = {"image_processor_type": "DINOv3ViTImageProcessorFast", "size": {"height": 16, "width": 16}}
    settings |= {"image_mean": [0.2] * 3, "image_std": [0.4] * 3, "crop_size": None, "do_center_crop": None}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    model = get_continual_model(load_base(str(tmp_path)), RainbowPromptConfig())
    assert_close(model.preprocess([Image.new("RGB", (20, 30), "white")]), torch.full((1, 3, 16, 16), 2.0))


def saved_without(part, encoder, folder):
    weights = {name: weight for name, weight in encoder.state_dict().items() if part not in name}
    encoder.save_pretrained(folder, state_dict=weights)
    return str(folder)


@pytest.mark.parametrize("way", ["missing", "copied", "other size", "from its config", "another encoder"])
def test_a_base_with_newly_initialised_weights_is_refused(way, tmp_path):
    encoder = tiny.make_base("vit")
    if way == "another encoder":
        encoder = transformers.ViTMSNModel(transformers.ViTMSNConfig(**tiny.VISION, intermediate_size=48))
    folder = saved_without("pooler" if way in ("other size", "from its config") else "projection", encoder, tmp_path)
    options = {"image_size": 24, "ignore_mismatched_sizes": True} if way == "other size" else {}
    torch.manual_seed(0)
    base = transformers.AutoModel.from_pretrained(folder, **options)
    if way == "from its config":
        base = transformers.AutoModel.from_config(base.config)
    torch.manual_seed(0)
    with pytest.raises(ValueError, match=r"lacks weights of this encoder, such as embeddings\."):
        tiny.make_model("simplecil", copy.deepcopy(base) if way == "copied" else base)


def test_a_copied_base_with_a_new_pooler_loads_again(tmp_path):
    base = copy.deepcopy(load_base(saved_without("pooler", tiny.make_base("vit"), tmp_path / "base")))
    model = tiny.teach(tiny.make_model("simplecil", base))
    model.save_pretrained(tmp_path / "model")
    assert_close(tiny.probe(AutoContinualModel.from_pretrained(tmp_path / "model")), tiny.probe(model))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    tiny.base_config("vit").save_pretrained(tmp_path)
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 88249960\n")
    with pytest.raises(OSError, match=f"{name} is only a Git LFS pointer.*git lfs pull"):
        load_base(str(tmp_path))


def test_a_base_that_has_moved_names_both_ways_out(base_folders, tmp_path):
    base = load_base(str(shutil.copytree(base_folders["vit"], tmp_path / "old")))
    tiny.make_model("simplecil", base).save_pretrained(tmp_path / "model")
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(FileNotFoundError, match=r"--base.*from_pretrained\(base, path\)"):
        AutoContinualModel.from_pretrained(tmp_path / "model")


def test_the_token_reaches_a_private_bases_weights_processor_and_tokenizer(hub, base_folders, tmp_path):
    commit = hub.commit("me/private-clip", tiny.files_in(Path(base_folders["clip"])))
    hub.private.add("me/private-clip")
    base = transformers.AutoModel.from_pretrained("me/private-clip", token=TOKEN, cache_dir=tmp_path / "cache")
    config = METHODS["zero-shot"].config_class()
    with pytest.raises(OSError, match=r"\A.*If it is private, pass token=.*\Z"):
        get_continual_model(base, config)
    model = tiny.teach(get_continual_model(base, config, token=TOKEN))
    model.save_pretrained(tmp_path / "model")
    assert model.method.backbone.revision == commit
    assert not any(TOKEN.encode() in content for content in tiny.files_in(tmp_path / "model").values())
    assert_close(tiny.probe(AutoContinualModel.from_pretrained(tmp_path / "model", token=TOKEN)), tiny.probe(model))


def test_siglip_2_naflex_is_refused():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**sizes))
    with pytest.raises(ValueError, match="Siglip2VisionModel is not supported"):
        get_continual_model(base, SimpleCILConfig(), transformers.Siglip2ImageProcessorPil())


@pytest.mark.parametrize("error", [RuntimeError("Unknown model (vit_new)"), ImportError("\nIt requires timm.\nMore.")])
def test_a_base_that_timm_refuses_gets_one_line(error, base_folders, monkeypatch):
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", Mock(side_effect=error))
    with pytest.raises(OSError, match=r"\ACannot load the base model \S+: (Unknown model|It requires timm).*\Z"):
        load_base(base_folders["vit"])


def test_loading_a_classifiers_encoder_writes_nothing_to_a_log(tmp_path, capsys, caplog, monkeypatch):
    transformers.ViTForImageClassification(tiny.base_config("vit")).save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.utils.logging, "_tqdm_active", True)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        load_again(Backbone(load_base(str(tmp_path)), reads_text=False).identity)
        assert not caplog.text and not capsys.readouterr().err
        transformers.AutoModel.from_pretrained(tmp_path)  # the user's own loading is as loud as ever
    assert "classifier" in caplog.text and "Loading weights" in capsys.readouterr().err


def test_the_hubs_cifar_100_has_its_crab():
    assert [readable(name) for name in ("cra", "crab", "crane")] == ["crab", "crab", "crane"]


def test_resnets_and_timms_processors_crop_as_they_do():
    image = Image.effect_mandelbrot((90, 64), (-2, -1, 1, 1), 20).convert("RGB")
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 28}, crop_pct=0.875)
    ours = Preprocessing.from_processor(processor, None, center_crop=True)
    expected = processor(image, return_tensors="pt").pixel_values
    assert (pixel_values(ours, [image]) - expected).abs().mean() < 0.02
    timm = {"input_size": (3, 28, 28), "interpolation": "bicubic", "mean": [0.5] * 3, "std": [0.5] * 3}
    assert Preprocessing.from_processor(SimpleNamespace(data_config=timm | {"crop_pct": 0.875}), None, True) == ours


def test_attention_that_ignores_prefixes_is_noticed(monkeypatch):
    monkeypatch.setattr(vision, "accept_prefixes", lambda attention: None)
    with pytest.raises(RuntimeError, match="ignores our attention"):
        encoder_of(tiny.make_base("vit"))


def fingerprint(base):
    return Backbone(base, reads_text=False).identity.fingerprint


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_fingerprint_ignores_the_dtype_and_the_pooler(dtype):
    other = tiny.make_base("vit").to(dtype)
    torch.nn.init.normal_(other.pooler.dense.weight)
    assert fingerprint(tiny.make_base("vit")).matches(fingerprint(other))


@torch.no_grad()
def test_the_fingerprint_notices_a_change_in_any_weight():
    base = tiny.make_base("vit")
    original = fingerprint(base)
    for name, weight in base.named_parameters():
        before = weight.clone()
        weight.mul_(1.02).add_(0 if weight.any() else 1e-3)
        assert original.matches(fingerprint(base)) == name.startswith("pooler"), name
        weight.copy_(before)


def test_the_lora_trains_on_the_first_task_only():
    model = tiny.teach(tiny.first_task_model(lora_rank=2), tiny.TASKS[:1])
    adapted = model.method.backbone.image(PIXELS)
    assert not torch.allclose(adapted, stock_features(tiny.make_base("vit")), atol=1e-4)
    assert torch.equal(tiny.teach(model, tiny.TASKS[1:]).method.backbone.image(PIXELS), adapted)


def test_an_adapter_on_other_layers_is_never_trained_and_its_scale_counts():
    def adapted(alpha):
        torch.manual_seed(0)
        return get_peft_model(tiny.make_base("vit"), LoraConfig(target_modules=["k_proj"], lora_alpha=alpha))

    model = tiny.first_task_model(base=adapted(8))
    model.begin_task(tiny.dataset(tiny.TASKS[0]))
    assert not any(parameter.requires_grad for parameter in model.method.backbone.parameters())
    assert [fingerprint(adapted(8)).matches(fingerprint(adapted(alpha))) for alpha in (8, 64)] == [True, False]


@pytest.mark.parametrize("processor", ["AMD EPYC", "Intel Xeon"])
def test_matrix_products_are_the_same_on_either_kind_of_processor(processor, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": processor}, raising=False)
    layer, inputs = torch.nn.Linear(8, 5).requires_grad_(False), torch.randn(2, 3, 8)
    speed_up_linears(layer)
    assert_close(layer(inputs), inputs @ layer.weight.T + layer.bias)
    layer(inputs.requires_grad_()).sum().backward()
    assert_close(inputs.grad, layer.weight.sum(dim=0).expand_as(inputs))
