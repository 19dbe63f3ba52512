"""One method with one seed on one scenario. It saves after each task, so that it can go on after a kill."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from torch import nn

from ..methods.cache import FeatureCache
from ..methods.class_text import TextMethodConfig
from ..model import ContinualModel, get_continual_model
from ..storage.files import write_atomically
from ..storage.folder import holds_model, open_folder
from ..training.checkpoint import remove_checkpoints
from ..training.config import training_dtype
from ..training.trainer import ContinualTrainer
from .measure import Examination
from .recipe import Contestant
from .scenario import Scenario

Stage = dict[str, Any]  # a task's report, and the measures after it


class Run:
    def __init__(self, contestant: Contestant, seed: int, scenario: Scenario, base: nn.Module, root: Path) -> None:
        self.scenario, self.base = scenario.as_one_task() if contestant.joint else scenario, base
        config = contestant.config
        if isinstance(config, TextMethodConfig):
            config = replace(config, class_texts=scenario.texts | config.class_texts)
        self.config, training = config, replace(contestant.training, seed=seed)
        # The folder is named after all that decides the result, so a changed recipe never finds stale figures.
        tasks = [(name, images.class_names, images.digest) for name, images in self.scenario.tasks.items()]
        test = (scenario.test.digest, self.scenario.test_tasks.tolist(), scenario.classes)
        digest = hashlib.sha256(repr((contestant.base, config, training, tasks, test)).encode()).hexdigest()
        self.folder = root / "runs" / digest[:16]
        self.training = replace(training, checkpoint_dir=str(self.folder / "checkpoints"))

    def complete(self, accelerator: Accelerator, *, batch_voting: bool) -> dict[str, Any]:
        """Learn and measure whatever is still missing, and return the whole record."""
        accelerator.wait_for_everyone()
        saved, record = self.folder / "model", self.folder / "stages.json"
        if holds_model(saved):
            model = ContinualModel.from_pretrained(self.base, saved)
            stages = json.loads(record.read_bytes())[: len(model.task_names)]  # the record is written first
        else:
            model, stages = get_continual_model(self.base, self.config), []
        trainer, cache = ContinualTrainer(model, self.training, accelerator), FeatureCache()
        trainer.processes.check_agree(len(stages))

        def write_record() -> None:
            if accelerator.is_main_process:
                write_atomically(record, json.dumps(stages).encode())

        for name, images in list(self.scenario.tasks.items())[len(stages) :]:
            stage: Stage = {"recipe": asdict(self.training.applied_to(model.method.recipe))}
            stage |= asdict(trainer.train_task(images, name)) | model.method.describe_task(model.method.tasks[-1])
            with model.method.caching(cache):
                examination = Examination(model, self.scenario, trainer.processes)
                if len(stages) + 1 == len(self.scenario.tasks) // 2:  # halfway, as many classes are unknown as known
                    stage |= {"unknown_auroc": examination.unknown_auroc()}
                stages.append(stage | examination.measures())
            write_record()
            model.save_pretrained(saved)
            if accelerator.is_main_process:
                remove_checkpoints(self.folder / "checkpoints")
        if batch_voting and not model.statistics and "batch_voting" not in stages[-1]:
            with model.method.caching(cache):
                examination = Examination(model, self.scenario, trainer.processes)
                stages[-1]["batch_voting"] = examination.accuracy_with_batch_voting()
            write_record()
        return self._record(trainer, stages) if accelerator.is_main_process else {}

    def _record(self, trainer: ContinualTrainer, stages: list[Stage]) -> dict[str, Any]:
        manifest, accelerator = open_folder(self.folder / "model").manifest, trainer.accelerator
        dtype = training_dtype(self.training.precision, accelerator.mixed_precision, accelerator.device)
        return {
            "folder": f"runs/{self.folder.name}",
            "base": {"name": manifest.base.name, "revision": manifest.base.revision},
            "config": manifest.config,
            "training": self.training.to_dict() | {"checkpoint_dir": None, "dtype": str(dtype)},
            "task_bytes": [task.file.size for task in manifest.tasks],
            "stages": stages,
        }
