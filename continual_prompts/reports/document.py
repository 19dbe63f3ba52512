"""The results as results.json holds them. Its keys are a released format."""

from dataclasses import asdict
from typing import Any

from .labels import labelled_costs, labelled_measures, labelled_spreads
from .results import MethodResult, Results, RunRecord, RunResult


def document_of(results: Results) -> dict[str, Any]:
    return {
        "recipe": results.recipe,
        "environment": results.environment,
        "methods": [_method(method) for method in results.methods],
    }


def _method(method: MethodResult) -> dict[str, Any]:
    spreads = labelled_spreads(method)
    return {
        "name": method.name,
        "method": method.method,
        "classifier": method.classifier,
        "joint": method.joint,
        "summary": _with_forgetting({label: asdict(spread) for label, spread in spreads.items()}),
        "runs": [_run(run) for run in method.runs],
    }


def _run(run: RunResult) -> dict[str, Any]:
    alone = run.second_data_alone
    return {
        "seed": run.seed,
        "test_images": run.test_images,
        **_record(run.record),
        "second_data_alone": None if alone is None else _record(alone),
        "measures": _with_forgetting(labelled_measures(run.measures)),
        "costs": labelled_costs(run.costs),
    }


def _with_forgetting(figures: dict[str, Any]) -> dict[str, Any]:
    """One task has nothing to forget, which is written as null. Other figures that do not apply are left out."""
    return figures | {"forgetting": figures.get("forgetting")}


def _record(record: RunRecord) -> dict[str, Any]:
    return {
        "folder": record.folder,
        "base": {"name": record.base_name, "revision": record.base_revision},
        "config": record.config,
        "training": record.training,
        "task_bytes": record.task_bytes,
        "shared_bytes": record.shared_bytes,
        "training_bytes": record.training_bytes,
        "stages": [stage.to_dict() for stage in record.stages],
    }
