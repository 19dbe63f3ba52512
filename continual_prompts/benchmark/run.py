"""One method with one seed on one scenario. It saves after each task, so that it can go on after a kill."""

import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from ..methods.abilities import DescribesTasks
from ..methods.text_prompts import TextMethodConfig
from ..model import ContinualModel, get_continual_model
from ..reports.results import RunRecord, Stage
from ..state.task import Task
from ..storage.files import write_atomically
from ..storage.folder import holds_model, open_folder
from ..trainer import ContinualTrainer
from ..training.checkpoint import remove_checkpoints
from ..training.config import training_dtype
from .config import Entry
from .evaluator import Evaluator, selector_of
from .scenario import Scenario
from .timing import Stopwatch


class Run:
    def __init__(self, entry: Entry, seed: int, scenario: Scenario, base: nn.Module, root: Path) -> None:
        self.scenario = scenario.as_one_task() if entry.joint else scenario
        self.base = base
        config = entry.config
        if isinstance(config, TextMethodConfig):
            config = replace(config, class_texts=scenario.texts | config.class_texts)
        self.config = config
        training = replace(entry.training, seed=seed)
        # The folder is named after the settings and the images, so a changed config never finds stale figures.
        tasks = [(name, images.class_names, images.digest) for name, images in self.scenario.tasks.items()]
        test = (scenario.test.digest, self.scenario.test_tasks.tolist(), scenario.classes)
        identity = repr((entry.base, config, training, tasks, test))
        digest = hashlib.sha256(identity.encode()).hexdigest()
        self.folder = root / "runs" / digest[:16]
        self.model_folder = self.folder / "model"
        self.stages_file = self.folder / "stages.json"
        self.checkpoints = self.folder / "checkpoints"
        self.training = replace(training, checkpoint_dir=str(self.checkpoints))

    def check(self) -> None:
        """Raise now if the method does not suit its base or one of the tasks, and not hours later."""
        method = get_continual_model(self.base, self.config).method
        for name, images in self.scenario.tasks.items():
            task = Task.following([], name, images.class_names, len(images))
            method.check_task(task)

    def complete(self, accelerator: Accelerator, *, batch_voting: bool) -> RunRecord | None:
        """Learn and measure whatever is still missing. The main process gets the whole record, and the others None."""
        accelerator.wait_for_everyone()
        model, stages = self._resume()
        trainer = ContinualTrainer(model, self.training, accelerator)
        trainer.processes.check_agree(len(stages))
        remaining = list(self.scenario.tasks)[len(stages) :]
        for name in remaining:
            stages.append(self._learn_and_measure(trainer, name))
            self._write_stages(stages, accelerator)
            model.save_pretrained(self.model_folder)
            if accelerator.is_main_process:
                remove_checkpoints(self.checkpoints)
        if batch_voting and selector_of(model.method) and stages[-1].batch_voting is None:
            evaluator = Evaluator(trainer, self.scenario)
            stages[-1].batch_voting = evaluator.accuracy_with_batch_voting()
            self._write_stages(stages, accelerator)
        return self._record(stages) if accelerator.is_main_process else None

    def _resume(self) -> tuple[ContinualModel, list[Stage]]:
        """The saved model and its stages, or else a new model and none."""
        if not holds_model(self.model_folder):
            return get_continual_model(self.base, self.config), []
        model = ContinualModel.from_pretrained(self.base, self.model_folder)
        written = json.loads(self.stages_file.read_bytes())
        learned = written[: len(model.task_names)]  # a stage is written before its model, so it may be one ahead
        return model, [Stage(**values) for values in learned]

    def _write_stages(self, stages: list[Stage], accelerator: Accelerator) -> None:
        if accelerator.is_main_process:
            text = json.dumps([stage.model_dump(exclude_unset=True) for stage in stages])
            write_atomically(self.stages_file, text.encode())

    def _learn_and_measure(self, trainer: ContinualTrainer, name: str) -> Stage:
        model = trainer.model
        accelerator = trainer.accelerator
        processes = accelerator.num_processes
        images = self.scenario.tasks[name]
        recipe = self.training.applied_to(model.method.recipe)
        resumes = any(self.checkpoints.glob("*"))

        plan = trainer.plan_task(images)
        report = trainer.train_task(plan, name, same_classes=True)
        stage = asdict(report)
        if isinstance(method := model.method, DescribesTasks):
            stage |= method.describe_task(method.tasks[-1])
        epochs = report.epochs or 1.0
        dtype = torch.float32
        if report.steps:
            dtype = training_dtype(self.training.precision, accelerator.mixed_precision, accelerator.device)
        stage |= {"recipe": asdict(recipe), "epochs": epochs, "dtype": str(dtype), "processes": processes}
        stopwatch = Stopwatch(model, self.base)
        if plan.images and not resumes:  # or the seconds are only those since the checkpoint
            stage["learning"] = stopwatch.learning(plan.taught, report.seconds * processes, epochs, dtype)

        evaluator = Evaluator(trainer, self.scenario)
        stage |= evaluator.evaluate()
        if len(model.task_names) == len(self.scenario.tasks) // 2:  # as many classes are unknown as known
            stage["unknown_auroc"] = evaluator.unknown_auroc()
        is_taught = evaluator.exam.data.labels >= 0
        stage["prediction"] = stopwatch.prediction(self.scenario.test.where(is_taught.tolist()))
        return Stage(**stage)

    def _record(self, stages: list[Stage]) -> RunRecord:
        manifest = open_folder(self.model_folder).manifest
        assert manifest.training is not None  # a run saves all of its model
        return RunRecord(
            folder=f"runs/{self.folder.name}",
            base={"name": manifest.base.name, "revision": manifest.base.revision},
            config=manifest.config,
            training=self.training.to_dict() | {"checkpoint_dir": None},
            task_bytes=[task.file.size for task in manifest.tasks],
            shared_bytes=manifest.shared.size,
            training_bytes=manifest.training.size,
            stages=stages,
        )
