"""`continual-prompts info`. Nothing here may import torch."""

from argparse import Namespace
from typing import Any

from ..storage.hub import open_model
from ..storage.manifest import Manifest, TaskRecord
from .output import show

_COLUMNS = ("task", "date", "images", "size", "classes")
_CSV_COLUMNS = ("task", "images", "bytes", "classes", "date")


def info(options: Namespace) -> None:
    manifest = open_model(options.model).manifest
    document = manifest.to_dict()
    document["class_names"] = manifest.class_names
    document["task_names"] = [task.name for task in manifest.learned_tasks]
    del document["base"]["fingerprint"], document["setting_checksums"]
    # What is no task has its place in the JSON, but not under "tasks".
    entries = document["tasks"]
    document["tasks"] = [entry for entry in entries if entry["kind"] == "task"]
    document["other_entries"] = [entry for entry in entries if entry["kind"] != "task"]
    rows = [_row(task, options.format) for task in manifest.learned_tasks]
    lines = [f"{name + ':':<11}{value}" for name, value in _facts(manifest).items()]
    show(options.format, document, rows, "\n".join(lines))


def _row(task: TaskRecord, form: str) -> dict[str, Any]:
    cells = vars(task) | {"task": task.name, "classes": ", ".join(task.class_names)}
    cells |= {"bytes": task.file.size, "size": _size(task.file.size)}
    return {column: cells[column] for column in (_CSV_COLUMNS if form == "csv" else _COLUMNS)}


def _facts(manifest: Manifest) -> dict[str, str]:
    predicting = manifest.shared.size + sum(task.file.size for task in manifest.tasks)
    learning = sum(file.size for file in manifest.state_files) - manifest.shared.size
    facts = {
        "base": f"{manifest.base.name or 'unnamed'} ({manifest.base.architecture})",
        "input": manifest.input_sizes,
        "method": f"{manifest.method}, with the {manifest.config.get('classifier')} classifier",
        "classes": str(len(manifest.class_names)),
        "threshold": _threshold(manifest),
        "size": f"{_size(predicting)}, needed to predict",
        "training": f"{_size(learning)}, needed only to learn more",
    }
    if manifest.is_inference_only:
        facts["training"] = "left out: this copy only predicts"
    if undo := manifest.undo:
        undoing = sum(file.size for file in undo.state_files if file not in manifest.state_files)
        facts["undo"] = f"{_size(undoing)}, needed only to undo the last task"
    if examples := [entry for entry in manifest.tasks if entry.kind == "examples"]:
        facts["examples"] = f"{sum(entry.images for entry in examples)} added, last on {examples[-1].date}"
    if removed := [entry.name for entry in manifest.tasks if entry.kind == "removed"]:
        facts["removed"] = f"{', '.join(removed)}; what that trained into the features stays"
    return facts


def _threshold(manifest: Manifest) -> str:
    acceptance = manifest.acceptance
    if acceptance is None:
        return "none; calibrate chooses one"
    if not acceptance.holds_for(manifest.config.get("second_pass_threshold")):
        return f"{acceptance.score:.3f}, stale: it still applies, but the model has changed; calibrate again"
    promise = f"for at most {100 * acceptance.max_error:g}% errors"
    return f"{acceptance.score:.3f}, {promise}; it labelled {acceptance.coverage:.1%} of the held-out images"


def _size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} GB"
