"""Teach a saved model one more task, or start one: python examples/monthly_update.py MODEL_DIR DATA [BASE]

It also runs on several devices: accelerate launch examples/monthly_update.py MODEL_DIR DATA
"""

import sys
from pathlib import Path

from transformers import AutoModel

from continual_prompts import AutoContinualModel, ContinualTrainer, RainbowPromptConfig, get_continual_model


def main(folder, data, base="facebook/dinov2-small"):
    if Path(folder).exists():
        model = AutoContinualModel.from_pretrained(folder)
    else:
        model = get_continual_model(AutoModel.from_pretrained(base), RainbowPromptConfig())
    trainer = ContinualTrainer(model)
    report = trainer.train_task(data)
    model.save_pretrained(folder)
    trainer.accelerator.print(f"{report.name} added {report.new_classes}. The model knows {model.class_names}.")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
