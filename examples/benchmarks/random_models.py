"""Models of real sizes with random weights, and images for them. They time like the real ones, and need no download."""

from dataclasses import replace

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from continual_prompts import get_continual_model
from continual_prompts.classifiers.base import TaskFeatures
from continual_prompts.classifiers.scaled import TwoPassClassifier
from continual_prompts.state.task import Task
from continual_prompts.utils.lazy import Lazy

LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
LARGE_TEXT = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
SIZES = {  # each with its config, and the edge of its input
    "dinov2-small": (transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518), 112),
    "ViT-B/16": (transformers.ViTConfig(), 224),
    "SigLIP, small images": (transformers.SiglipVisionConfig(image_size=112), 112),
    "SigLIP": (transformers.SiglipVisionConfig(), 224),
    "CLIP L/14": (
        transformers.CLIPConfig(text_config=LARGE_TEXT, vision_config=LARGE | {"patch_size": 14}, projection_dim=768),
        224,
    ),
}
CLASSES_PER_TASK = 10
IMAGES_PER_CLASS = 10  # of a pretended task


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
    rng = np.random.default_rng(task)
    names = class_names(task)
    for index in range(count):
        path = folder / names[index % len(names)] / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((320, 240)).save(path)
    return folder


def pretend_tasks(model, count):
    """Repeat the last task's tensors, and teach random features, until `model` has `count` tasks."""
    state = model.state
    last = state.finished[-1]
    finished = list(state.finished)
    training = dict(state.training.get())
    for index in range(len(finished), count):
        earlier = [entry.task for entry in finished]
        task = Task.following(earlier, f"pretended-{index}", class_names(index), last.task.images)
        finished.append(replace(last, task=task))
        if "base_prompts" in training:
            training["base_prompts"] = torch.cat([training["base_prompts"], training["base_prompts"][:, -1:]], dim=1)

    classifier = state.classifier
    if classifier and count > len(state.finished):
        class_ids = torch.arange(len(state.class_names), count * CLASSES_PER_TASK)
        labels = class_ids.repeat(IMAGES_PER_CLASS)
        features = TaskFeatures(torch.randn(len(labels), sum(model.method.feature_parts)), labels, class_ids)
        classifier = classifier.learn(features)
        if isinstance(classifier, TwoPassClassifier):
            classifier = classifier.learn_prompted(features)
    model.commit(replace(state, finished=tuple(finished), training=Lazy.of(training), classifier=classifier))
    return model
