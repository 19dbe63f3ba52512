"""Packed text encoding against one 77-token sequence for each name, at the size of CLIP B/32's text tower.

The weights are random. Both sides use the same matrix kernels.
"""

import random

import torch
from measuring import measure, resident_megabytes
from tokenizers import Tokenizer, models, processors
from transformers import CLIPConfig, CLIPModel

from continual_prompts.backbones.backbone import speed_up_linears
from continual_prompts.backbones.text import ClipText

PROMPT_LENGTH = 8
IMAGES = 8
START = 49406
END = 49407


def main():
    torch.manual_seed(0)
    random.seed(0)
    clip = CLIPModel(CLIPConfig(vision_config={"num_hidden_layers": 1})).eval().requires_grad_(False)
    speed_up_linears(clip)
    tokenizer = Tokenizer(models.BPE())
    encoder = ClipText(clip)
    tokenizer.post_processor = processors.RobertaProcessing(("end", END), ("start", START))
    encoder.set_tokenizer(tokenizer.to_str())
    prompts = torch.randn(IMAGES, PROMPT_LENGTH, encoder.width)

    def packed(names):
        encoder.all_pairs(prompts, names)

    def packed_with_backward(names):
        encoder.all_pairs(prompts.clone().requires_grad_(), names).sum().backward()

    def literal(names):  # for one image, which already makes a large batch
        rows = [[START, *[0] * PROMPT_LENGTH, *name, *[END] * 77][:77] for name in names]
        clip.text_projection(clip.text_model(torch.tensor(rows)).pooler_output)

    # Like CIFAR-100's names: mostly one token, sometimes two, and a full stop.
    names = [[random.randrange(START) for _ in range(random.choice([2, 2, 2, 3]))] for _ in range(1000)]
    packed_with_backward(names[:2])
    resting = resident_megabytes()
    for function, images in [(packed, IMAGES), (packed_with_backward, IMAGES), (literal, 1)]:
        for classes in (10, 100, 1000):
            seconds, peak = measure(function, names[:classes])
            print(
                f"{function.__name__:21}{classes:5} classes {seconds / images:8.3f} s an image {peak - resting:6.0f} MB"
            )


if __name__ == "__main__":
    main()
