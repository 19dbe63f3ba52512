"""From a run's stages to the figures that papers report, and their spread over seeds."""

import statistics
from typing import Any

from ..metrics import forgetting

BATCH_VOTING = "batch voting (leaks the task)"


def measures_of(run: dict[str, Any], batch_voting: bool) -> dict[str, float]:
    """All from 0 to 1, or differences of such. What does not apply to the run is left out."""
    stages, last = run["stages"], run["stages"][-1]
    measures = {"final accuracy": last["accuracy"], "per-class mean": last["per_class_mean"]}
    if len(stages) > 1:
        measures |= {
            "mean accuracy": statistics.fmean(stage["accuracy"] for stage in stages),
            "forgetting": forgetting([stage["per_task"] for stage in stages]),
            "right task": last["right_task"],
            "unknown AUROC": stages[len(stages) // 2 - 1]["unknown_auroc"],
            BATCH_VOTING: last.get("batch_voting") if batch_voting else None,
        }
    measures["calibration error"] = last["calibration_error"]
    if len(datasets := last["per_dataset"]) > 1:
        measures |= {f"on {name}": accuracy for name, accuracy in datasets.items()}
    if alone := run["second_data_alone"]:
        first, second = datasets
        before_second = stages[-1 - len(alone["stages"])]
        measures["forward transfer"] = datasets[second] - alone["stages"][-1]["accuracy"]
        measures["backward transfer"] = datasets[first] - before_second["per_dataset"][first]
    return {name: value for name, value in measures.items() if value is not None}


def spread_of(runs: list[dict[str, Any]]) -> dict[str, dict[str, float | None]]:
    """Each measure's mean over the runs, and with several its standard deviation."""
    values: dict[str, list[float]] = {}
    for name, value in (item for run in runs for item in run["measures"].items()):
        values.setdefault(name, []).append(value)
    return {
        name: {"mean": statistics.fmean(seen), "deviation": statistics.stdev(seen) if len(seen) > 1 else None}
        for name, seen in values.items()
    }


def table_of(results: dict[str, Any], *, with_spread: bool) -> list[dict[str, Any]]:
    """A row for each method. The cells are numbers, or `with_spread` text such as "81.2 ± 0.4", in percent."""
    columns = dict.fromkeys(name for method in results["methods"] for name in method["summary"])

    def cell(spread: dict[str, Any] | None) -> Any:
        if spread is None or not with_spread:
            return spread and spread["mean"]
        return " ± ".join(f"{100 * value:.1f}" for value in spread.values() if value is not None)

    return [
        {
            "method": method["name"],
            "classifier": method["classifier"],
            "seeds": len(method["runs"]),
            **{name: cell(method["summary"].get(name)) for name in columns},
        }
        for method in results["methods"]
    ]
