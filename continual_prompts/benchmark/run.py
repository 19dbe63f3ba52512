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
from ..model import ContinualModel, get_continual_model
from ..state.task import Task
from ..storage.files import write_atomically
from ..storage.folder import holds_model, open_folder
from ..training.checkpoint import remove_checkpoints
from ..training.config import training_dtype
from ..training.trainer import ContinualTrainer
from .evaluator import Evaluator, selector_of
from .recipe import Entry
from .scenario import Scenario
from .timing import Stopwatch

Stage = dict[str, Any]  # a task's report, and the measures after it


class Run:
    def __init__(self, entry: Entry, seed: int, scenario: Scenario, base: nn.Module, root: Path) -> None:
        self.scenario = scenario.as_one_task() if entry.joint else scenario
        self.base = base
        config = entry.config
        if isinstance(config, TextMethodConfig):
            config = replace(config, class_texts=scenario.texts | config.class_texts)
        self.config = config
        training = replace(entry.training, seed=seed)
        # The folder is named after the settings and the images, so a changed recipe never finds stale figures.
        tasks = [(name, images.class_names, images.digest) for name, images in self.scenario.tasks.items()]
        test = (scenario.test.digest, self.scenario.test_tasks.tolist(), scenario.classes)
        digest = hashlib.sha256(repr((entry.base, config, training, tasks, test)).encode()).hexdigest()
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
        saved = self.folder / "model"
        record = self.folder / "stages.json"
        if holds_model(saved):
            model = ContinualModel.from_pretrained(self.base, saved)
            stages = json.loads(record.read_bytes())[: len(model.task_names)]  # the record is written first
        else:
            model = get_continual_model(self.base, self.config)
            stages = []
        trainer = ContinualTrainer(model, self.training, accelerator)
        cache = FeatureCache()
        trainer.processes.check_agree(len(stages))

        def write_record() -> None:
            if accelerator.is_main_process:
                write_atomically(record, json.dumps(stages).encode())

        for name in list(self.scenario.tasks)[len(stages) :]:
            stages.append(self._learn(trainer, name) | self._evaluate(trainer, cache))
            write_record()
            model.save_pretrained(saved)
            if accelerator.is_main_process:
                remove_checkpoints(self.checkpoints)
        if batch_voting and selector_of(model.method) and "batch_voting" not in stages[-1]:
            evaluator = Evaluator(model, self.scenario, trainer.processes, cache)
            stages[-1]["batch_voting"] = evaluator.accuracy_with_batch_voting()
            write_record()
        return self._record(stages) if accelerator.is_main_process else {}

    def _learn(self, trainer: ContinualTrainer, name: str) -> Stage:
        model = trainer.model
        accelerator = trainer.accelerator
        images = self.scenario.tasks[name]
        recipe = self.training.applied_to(model.method.recipe)
        resumes = any(self.checkpoints.glob("*"))
        report = trainer.train_task(images, name)
        processes = accelerator.num_processes
        epochs = 1.0
        dtype = torch.float32
        if report.steps:
            accumulation = self.training.gradient_accumulation_steps or accelerator.gradient_accumulation_steps
            epochs = report.steps / math.ceil(len(images) / (recipe.batch_size * accumulation * processes))
            dtype = training_dtype(self.training.precision, accelerator.mixed_precision, accelerator.device)
        stage = asdict(report) | model.method.describe_task(model.method.tasks[-1])
        stage |= {"recipe": asdict(recipe), "epochs": epochs, "dtype": str(dtype), "processes": processes}
        if not resumes:  # or the seconds are only those since the checkpoint
            stage["learning"] = Stopwatch(model, self.base).learning(images, report.seconds * processes, epochs, dtype)
        return stage

    def _evaluate(self, trainer: ContinualTrainer, cache: FeatureCache) -> Stage:
        model = trainer.model
        test = self.scenario.test
        evaluator = Evaluator(model, self.scenario, trainer.processes, cache)
        stage = evaluator.measures()
        if len(model.task_names) == len(self.scenario.tasks) // 2:  # as many classes are unknown as known
            stage["unknown_auroc"] = evaluator.unknown_auroc()
        taught = test.where((evaluator.data.labels >= 0).tolist())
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
