"""Models of real sizes with random weights, and images for them. They time like the real ones, and need no download."""

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from continual_prompts import get_continual_model
from continual_prompts.methods.knowledge import Task

LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
LARGE_TEXT = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
SIZES = {  # each with its config, and the edge of its input
    "dinov2-small": (transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518), 112),
    "ViT-B/16": (transformers.ViTConfig(), 224),
    "CLIP L/14": (
        transformers.CLIPConfig(text_config=LARGE_TEXT, vision_config=LARGE | {"patch_size": 14}, projection_dim=768),
        224,
    ),
}
CLASSES_PER_TASK = 10


def random_base(name, device):
    torch.manual_seed(0)
    with device:
        return transformers.AutoModel.from_config(SIZES[name][0]).eval().requires_grad_(False)


def wrap(base, name, config):
    edge = SIZES[name][1]
    processor = transformers.ViTImageProcessorPil(size=edge)
    processor.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer())
    return get_continual_model(base, config, processor)


def word_tokenizer():
    """One token for each word, as CLIP's has for nearly all of CIFAR-100's."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "start": 1, "end": 2, ".": 3}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.RobertaProcessing(("end", 2), ("start", 1))
    return tokenizer


def class_names(task):
    """Two names in ten have two words. Of CIFAR-100's, nine in a hundred do."""
    return [f"class{task}x{index}" + (" tree" if index < 2 else "") for index in range(CLASSES_PER_TASK)]


def write_task(folder, task, count):
    """`count` smooth JPEG images of 320 × 240 pixels, in a folder per class."""
    rng, names = np.random.default_rng(task), class_names(task)
    for index in range(count):
        path = folder / names[index % len(names)] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((320, 240)).save(path)
    return folder


def pretend_tasks(model, count):
    """Repeat all that `model` keeps for its last task, until it has `count` tasks."""
    known = model.method.snapshot()
    tasks, more = list(known.tasks), count - len(known.tasks)
    for index in range(len(tasks), count):
        tasks.append(Task.following(tasks, f"pretended-{index}", class_names(index), tasks[0].images))

    def grown(name, tensor):
        if name == "base_prompts":
            return torch.cat([tensor, *[tensor[:, -1:]] * more], dim=1)
        return torch.cat([tensor, *[tensor[-CLASSES_PER_TASK:]] * more]) if name.endswith("weights") else tensor

    shared, memory = ({name: grown(name, one) for name, one in part.items()} for part in (known.shared, known.memory))
    task_tensors = known.task_tensors + known.task_tensors[-1:] * more
    model.method.restore(known._replace(tasks=tuple(tasks), task_tensors=task_tensors, shared=shared, memory=memory))
    return model
