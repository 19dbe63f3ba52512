"""Learn a folder per class in a loop of your own: python examples/own_loop.py DATA [BASE]"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel

from continual_prompts import RainbowPromptConfig, get_continual_model

STEPS = 30
BATCH_SIZE = 16


def main(data, base="facebook/dinov2-small"):
    model = get_continual_model(AutoModel.from_pretrained(base), RainbowPromptConfig())
    files = [path for path in sorted(Path(data).glob("*/*")) if path.suffix.lower() in (".jpg", ".png")]

    model.begin_task(data)
    model.print_trainable_parameters()
    labels = torch.tensor([model.class_names.index(file.parent.name) for file in files])
    optimizer = torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-3)
    for step in range(STEPS):
        rows = torch.randperm(len(files))[:BATCH_SIZE]
        model.set_progress(step / STEPS)
        model(model.preprocess([files[row] for row in rows]), labels[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.end_task(data)

    print(files[0], model.predict(files[:1])[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
