"""`continual-prompts evaluate` and `info`."""

from argparse import Namespace
from dataclasses import asdict

from ..data.listing import EVALUATION_SPLITS
from ..model import AutoContinualModel
from ..storage.hub import open_model
from ..training.trainer import ContinualTrainer
from .inputs import read_data
from .output import show


def evaluate(options: Namespace) -> None:
    trainer = ContinualTrainer(AutoContinualModel.from_pretrained(options.model))
    report = trainer.evaluate(read_data(options, options.data, options.split or EVALUATION_SPLITS))
    groups = {
        "all": {"": report.accuracy},
        "classifier": report.per_classifier,
        "task": report.per_task,
        "class": report.per_class,
    }
    rows = [
        {"scope": scope, "name": name, "accuracy": accuracy}
        for scope, accuracies in groups.items()
        for name, accuracy in accuracies.items()
    ]
    if trainer.accelerator.is_main_process:
        show(options.format, asdict(report), rows, f"Accuracy {report.accuracy:.1%} on {report.images} images.")
    trainer.accelerator.end_training()


def info(options: Namespace) -> None:
    manifest = open_model(options.model).manifest
    rows = [
        {"task": task.name, "images": task.images, "bytes": task.file.size, "classes": ", ".join(task.class_names)}
        for task in manifest.tasks
    ]
    document = manifest.to_dict()
    document["class_names"] = manifest.class_names
    del document["base"]["fingerprint"], document["setting_checksums"]
    learning_bytes = sum(file.size for file in manifest.current.files) - manifest.shared.size
    summary = [
        f"base:     {manifest.base.name or 'unnamed'} ({manifest.base.architecture})",
        f"input:    {manifest.preprocessing.size} px",
        f"method:   {manifest.method}, with the {manifest.config.get('classifier')} classifier",
        f"classes:  {len(manifest.class_names)}",
        f"shared:   {manifest.shared.size:,} bytes",
        f"training: {learning_bytes:,} bytes, needed only to learn more",
    ]
    if undo := manifest.undo:
        undo_bytes = sum(file.size for file in undo.files if file not in manifest.current.files)
        summary.append(f"undo:     {undo_bytes:,} bytes, needed only to undo the last task")
    show(options.format, document, rows, "\n".join(summary))
