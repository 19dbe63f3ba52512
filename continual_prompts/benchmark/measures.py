"""From a run's stages to the figures that papers report. A figure that does not apply to a run is left out."""

from collections.abc import Sequence
from statistics import fmean

from ..reports.results import Figures, RunRecord, Timing
from ..utils.metrics import forgetting


def measures_of(record: RunRecord, second_data_alone: RunRecord | None, *, batch_voting: bool) -> Figures:
    """All from 0 to 1, or differences of such."""
    stages = record.stages
    last = stages[-1]
    measures: Figures = {"final accuracy": last.accuracy, "per-class mean": last.per_class_mean}
    if len(stages) > 1:
        measures["mean accuracy"] = fmean(stage.accuracy for stage in stages)
        measures["forgetting"] = forgetting([stage.per_task for stage in stages])
        measures["right task"] = last.right_task
        measures["unknown AUROC"] = stages[len(stages) // 2 - 1].unknown_auroc
        measures["batch voting (leaks the task)"] = last.batch_voting if batch_voting else None
    measures["calibration error"] = last.calibration_error
    if len(last.per_dataset) > 1:
        measures |= {f"on {name}": accuracy for name, accuracy in last.per_dataset.items()}
    if second_data_alone is not None:
        first, second = last.per_dataset
        before_second = stages[-1 - len(second_data_alone.stages)]
        measures["forward transfer"] = last.per_dataset[second] - second_data_alone.stages[-1].accuracy
        measures["backward transfer"] = last.per_dataset[first] - before_second.per_dataset[first]
    return _known(measures) | {"forgetting": measures.get("forgetting")}  # which results.json has even as null


def costs_of(record: RunRecord) -> Figures:
    costs = {
        "epochs": fmean(stage.epochs for stage in record.stages),
        "learning (F)": _in_plain_forwards([stage.learning for stage in record.stages if stage.learning]),
        "prediction (F)": _in_plain_forwards([record.stages[-1].prediction]),
        "bytes per task": fmean(record.task_bytes),
        "shared bytes": record.shared_bytes,
    }
    return _known(costs)


def _in_plain_forwards(timings: Sequence[Timing]) -> float | None:
    return sum(one.seconds for one in timings) / sum(one.plain_seconds for one in timings) if timings else None


def _known(figures: Figures) -> Figures:
    return {label: value for label, value in figures.items() if value is not None}
