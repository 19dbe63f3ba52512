"""One method with one seed on one scenario. It saves after each task, so that it can go on after a kill."""

import hashlib
import json
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from ..methods.cache import FeatureCache
from ..methods.class_text import TextMethodConfig
from ..methods.knowledge import Task
from ..model import ContinualModel, get_continual_model
from ..storage.files import write_atomically
from ..storage.folder import holds_model, open_folder
from ..training.checkpoint import remove_checkpoints
from ..training.config import training_dtype
from ..training.trainer import ContinualTrainer
from .measure import Examination, selector_of
from .recipe import Contestant
from .scenario import Scenario
from .timing import Stopwatch

Stage = dict[str, Any]  # a task's report, and the measures after it


class Run:
    def __init__(self, contestant: Contestant, seed: int, scenario: Scenario, base: nn.Module, root: Path) -> None:
        self.scenario, self.base = scenario.as_one_task() if contestant.joint else scenario, base
        config = contestant.config
        if isinstance(config, TextMethodConfig):
            config = replace(config, class_texts=scenario.texts | config.class_texts)
        self.config, training = config, replace(contestant.training, seed=seed)
        # The folder is named after the settings and the images, so a changed recipe never finds stale figures.
        tasks = [(name, images.class_names, images.digest) for name, images in self.scenario.tasks.items()]
        test = (scenario.test.digest, self.scenario.test_tasks.tolist(), scenario.classes)
        digest = hashlib.sha256(repr((contestant.base, config, training, tasks, test)).encode()).hexdigest()
        self.folder = root / "runs" / digest[:16]
        self.checkpoints = self.folder / "checkpoints"
        self.training = replace(training, checkpoint_dir=str(self.checkpoints))

    def check(self) -> None:
        """Raise now if the method does not suit its base or one of the tasks, and not hours later."""
        method = get_continual_model(self.base, self.config).method
        for name, images in self.scenario.tasks.items():
            method.check_task(Task.following([], name, images.class_names, len(images)))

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

        for name in list(self.scenario.tasks)[len(stages) :]:
            stages.append(self._learn(trainer, name) | self._examine(trainer, cache))
            write_record()
            model.save_pretrained(saved)
            if accelerator.is_main_process:
                remove_checkpoints(self.checkpoints)
        if batch_voting and selector_of(model) and "batch_voting" not in stages[-1]:
            with model.method.caching(cache):
                examination = Examination(model, self.scenario, trainer.processes)
                stages[-1]["batch_voting"] = examination.accuracy_with_batch_voting()
            write_record()
        return self._record(stages) if accelerator.is_main_process else {}

    def _learn(self, trainer: ContinualTrainer, name: str) -> Stage:
        model, accelerator, images = trainer.model, trainer.accelerator, self.scenario.tasks[name]
        recipe, resumes = self.training.applied_to(model.method.recipe), any(self.checkpoints.glob("*"))
        report, processes = trainer.train_task(images, name), accelerator.num_processes
        epochs, dtype = 1.0, torch.float32
        if report.steps:
            accumulation = self.training.gradient_accumulation_steps or accelerator.gradient_accumulation_steps
            epochs = report.steps / math.ceil(len(images) / (recipe.batch_size * accumulation * processes))
            dtype = training_dtype(self.training.precision, accelerator.mixed_precision, accelerator.device)
        stage = asdict(report) | model.method.describe_task(model.method.tasks[-1])
        stage |= {"recipe": asdict(recipe), "epochs": epochs, "dtype": str(dtype), "processes": processes}
        if not resumes:  # or the seconds are only those since the checkpoint
            stage["learning"] = Stopwatch(model, self.base).learning(images, report.seconds * processes, epochs, dtype)
        return stage

    def _examine(self, trainer: ContinualTrainer, cache: FeatureCache) -> Stage:
        model, test = trainer.model, self.scenario.test
        with model.method.caching(cache):
            examination = Examination(model, self.scenario, trainer.processes)
            stage = examination.measures()
            if len(model.task_names) == len(self.scenario.tasks) // 2:  # as many classes are unknown as known
                stage["unknown_auroc"] = examination.unknown_auroc()
        taught = test.where((examination.data.labels >= 0).tolist())
        return stage | {"prediction": Stopwatch(model, self.base).prediction(taught)}

    def _record(self, stages: list[Stage]) -> dict[str, Any]:
        manifest = open_folder(self.folder / "model").manifest
        return {
            "folder": f"runs/{self.folder.name}",
            "base": {"name": manifest.base.name, "revision": manifest.base.revision},
            "config": manifest.config,
            "training": self.training.to_dict() | {"checkpoint_dir": None},
            "task_bytes": [task.file.size for task in manifest.tasks],
            "shared_bytes": manifest.shared.size,
            "training_bytes": manifest.training.size,
            "stages": stages,
        }
