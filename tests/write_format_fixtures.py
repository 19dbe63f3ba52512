"""Write the saved models in tests/format_1: python -m tests.write_format_fixtures

Once a format is released its fixtures are never written again, because they stand for what users have saved.
"""

import json
import shutil
from pathlib import Path

import torch

from continual_prompts.methods.registry import METHODS

from . import tiny

SMALL = {
    "rainbow": {"prompt_length": 2, "projection_dim": 2, "alignment_dim": 2, "lora_rank": 1},
    "l2p": {"prompt_length": 2},
    "coda-prompt": {"components": 2},
    "cprompt": {"prompt_length": 2},
    "convprompt": {"prefix_length": 2, "kernel_size": 3, "generators": 2},
}

if __name__ == "__main__":
    root, base, logits = Path(__file__).parent / "format_1", tiny.make_base("clip").half(), {}
    shutil.rmtree(root, ignore_errors=True)
    base.save_pretrained(root / "base")
    pixels = torch.linspace(-20, 20, 2 * 3 * tiny.SIZE**2).sin().view(2, 3, tiny.SIZE, tiny.SIZE)
    for method in METHODS:
        model = tiny.teach(tiny.make_model(method, base, projection_size=16, **SMALL.get(method, {})))
        model.save_pretrained(root / method)
        (root / method / ".lock").unlink(missing_ok=True)
        logits[method] = model(pixels).logits.tolist()
    (root / "logits.json").write_text(json.dumps(logits) + "\n")
