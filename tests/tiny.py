"""Tiny random models, and small images that they can tell apart."""

import json
import zlib
from unittest.mock import patch

import numpy as np
import safetensors.torch
import torch
import transformers
from datasets import Dataset
from PIL import Image
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.processors import TemplateProcessing

from continual_prompts import ContinualTrainer, TrainingConfig, get_continual_model
from continual_prompts.methods.registry import METHODS

SIZE = 16
TASKS = [["ant", "bee", "cat"], ["dog", "eel"], ["fox", "gnu"]]
VISION = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": SIZE, "patch_size": 4}


def tokenizer():
    """CLIP's tokenizer with one token for each letter."""
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(letter + "</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    return transformers.CLIPTokenizer(
        vocab={token: i for i, token in enumerate(tokens)}, merges=[], model_max_length=77
    )


def siglip_tokenizer():
    """Like SigLIP 2's: no start token, and padding that is not the end token."""
    tokens = ["<pad>", "<eos>", *map(chr, range(128))]
    backend = Tokenizer(BPE({token: i for i, token in enumerate(tokens)}, merges=[]))
    backend.post_processor = TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=64, **special)


def base_config(kind):
    if kind == "vit":
        return transformers.ViTConfig(**VISION, intermediate_size=48, initializer_range=0.1, hidden_dropout_prob=0.1)
    if kind == "dinov2":
        return transformers.Dinov2Config(**VISION, initializer_range=0.1)
    if kind == "deit":
        return transformers.DeiTConfig(**VISION, intermediate_size=48, initializer_range=0.1)
    if kind == "registers":
        return transformers.Dinov2WithRegistersConfig(**VISION, initializer_range=0.1, num_register_tokens=2)
    if kind == "dinov3":
        return transformers.DINOv3ViTConfig(
            **VISION, intermediate_size=48, initializer_range=0.1, num_register_tokens=2
        )
    if kind == "siglip":
        text = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        text |= {"vocab_size": 130, "bos_token_id": None, "eos_token_id": 1}
        return transformers.SiglipConfig(vision_config={**VISION, "intermediate_size": 48}, text_config=text)
    # Like OpenAI's: towers of different widths, quick GELU, and an end-of-text id that is not the tokenizer's.
    text = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.CLIPConfig(
        vision_config={**VISION, "intermediate_size": 48, "hidden_act": "quick_gelu"},
        text_config={**text, "vocab_size": 514, "hidden_act": "quick_gelu", "bos_token_id": 0, "eos_token_id": 2},
        projection_dim=20,
    )


def make_base(kind, seed=0):
    # Versions of torch draw a truncated normal differently, and the weights must be the same on all.
    plain = {"trunc_normal_": lambda tensor, a, b, **options: tensor.data.normal_(**options)}
    with torch.random.fork_rng(devices=[]), patch.dict("transformers.initialization.TORCH_INIT_FUNCTIONS", plain):
        torch.manual_seed(seed)
        return transformers.AutoModel.from_config(base_config(kind)).eval()


def make_processor(kind="clip"):
    if kind == "siglip":
        images = transformers.SiglipImageProcessorPil(size={"height": SIZE, "width": SIZE})
        return transformers.SiglipProcessor(image_processor=images, tokenizer=siglip_tokenizer())
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": SIZE}, crop_size={"height": SIZE, "width": SIZE})
    return transformers.CLIPProcessor(image_processor=images, tokenizer=tokenizer())


def save_base(kind, folder):
    make_base(kind).save_pretrained(folder)
    make_processor(kind).image_processor.save_pretrained(folder)
    make_processor(kind).tokenizer.save_pretrained(folder)
    return str(folder)


def kind_for(method):
    return "clip" if METHODS[method].method_class.reads_text else "vit"


def make_model(method="rainbow", base=None, **settings):
    base = make_base(kind_for(method)) if base is None else base
    return get_continual_model(base, METHODS[method].config_class(**settings), make_processor(base.config.model_type))


def first_task_model(method="rainbow", base=None, **settings):
    """Only its first task adapts, so it trains on tasks too small for the default, and has two passes."""
    return make_model(method, base, **{"adapt_every_task": False} | settings)


def pictures(name, count=6, seed=0):
    """Noisy copies of a colour pattern that depends on the name."""
    pattern = np.random.default_rng(zlib.crc32(name.encode())).uniform(40, 215, (2, 2, 3))
    pattern = pattern.repeat(SIZE // 2, axis=0).repeat(SIZE // 2, axis=1)
    noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).normal(0, 12, (count, SIZE, SIZE, 3))
    return [Image.fromarray(pixels) for pixels in (pattern + noise).clip(0, 255).astype(np.uint8)]


def dataset(names, count=6, seed=0):
    images = [image for name in names for image in pictures(name, count, seed)]
    return Dataset.from_dict({"image": images, "label": [name for name in names for _ in range(count)]})


def write_folder(root, names, count=6, seed=0):
    for name in names:
        (root / name).mkdir(parents=True)
        for index, image in enumerate(pictures(name, count, seed)):
            image.save(root / name / f"{index}.png")
    return root


def trainer_for(model, **settings):
    return ContinualTrainer(model, TrainingConfig(**{"epochs": 2, "batch_size": 8, "precision": "fp32", **settings}))


def task_for(model, names):
    """A model that adapts to every task does so only from 32 images."""
    return dataset(names, 16 if model.config.adapt_every_task else 6)


def teach(model, tasks=TASKS[:2], **settings):
    for names in tasks:
        trainer_for(model, **settings).train_task(task_for(model, names))
    return model


def probe_images():
    """Images of the classes, and mixtures of two, of which a model is unsure."""
    images = [pictures(name, 1, seed=9)[0] for names in TASKS for name in names]
    return images + [Image.blend(image, images[index - 3], 0.5) for index, image in enumerate(images)]


@torch.no_grad()
def probe(model):
    return model(model.preprocess(probe_images())).logits.cpu()


def saved_tensors(model):
    return [
        tensor for content in model.bundle().contents.values() for tensor in safetensors.torch.load(content).values()
    ]


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def edit_manifest(folder, edit):
    path = folder / "continual_config.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


def variants():
    """Every registered method, and the options that change how one learns or classifies."""
    cases = {name: (name, {}) for name in METHODS}
    cases["rainbow-two-passes"] = ("rainbow", {"adapt_every_task": False})
    for name, registration in METHODS.items():
        if registration.config_class().classifier != "paper" and name != "lora":
            cases[f"{name}-paper"] = (name, {"classifier": "paper"})
    cases |= {f"{name}-lora": (name, {"lora_rank": 2}) for name in ("protps", "ranpac")}
    cases["rainbow-without-lora"] = ("rainbow", {"lora_rank": 0})
    cases |= {f"{name}-statistics": (name, {"classifier": "statistics"}) for name in ("rainbow", "simplecil")}
    cases["simplecil-gaussian"] = ("simplecil", {"classifier": "gaussian"})
    return cases
