"""From a run's stages to the figures that papers report, and their spread over seeds."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from ..training.metrics import forgetting

BATCH_VOTING = "batch voting (leaks the task)"
COSTS = {  # with their formats
    "epochs": ".3g",
    "learning (F)": ".2f",
    "prediction (F)": ".2f",
    "bytes per task": ",.0f",
    "shared bytes": ",.0f",
}

Row = dict[str, Any]


def measures_of(run: dict[str, Any], batch_voting: bool) -> dict[str, float]:
    """All from 0 to 1, or differences of such. What does not apply to the run is left out."""
    stages = run["stages"]
    last = run["stages"][-1]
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


def costs_of(run: dict[str, Any]) -> dict[str, float]:
    """Learning is over all tasks, and prediction after the last."""

    def in_f(work: str, stages: list[dict[str, Any]]) -> float | None:
        if not (timings := [stage[work] for stage in stages if work in stage]):
            return None
        return sum(timing["seconds"] for timing in timings) / sum(timing["plain_seconds"] for timing in timings)

    costs = {
        "epochs": statistics.fmean(stage["epochs"] for stage in run["stages"]),
        "learning (F)": in_f("learning", run["stages"]),
        "prediction (F)": in_f("prediction", run["stages"][-1:]),
        "bytes per task": statistics.fmean(run["task_bytes"]),
        "shared bytes": run["shared_bytes"],
    }
    return {name: value for name, value in costs.items() if value is not None}


def spread_of(runs: list[dict[str, Any]]) -> dict[str, dict[str, float | None]]:
    """Each measure's and cost's mean over the runs, and with several its standard deviation."""
    values: dict[str, list[float]] = {}
    for name, value in (item for run in runs for item in (run["measures"] | run["costs"]).items()):
        values.setdefault(name, []).append(value)
    return {
        name: {"mean": statistics.fmean(seen), "deviation": statistics.stdev(seen) if len(seen) > 1 else None}
        for name, seen in values.items()
    }


def means_of(results: dict[str, Any]) -> list[Row]:
    """A row of numbers for each method."""
    methods = results["methods"]
    rows = _table(methods, _columns(methods), lambda name, spread: spread["mean"])
    return [row | {"base": _base_of(method)} for row, method in zip(rows, methods, strict=True)]


def by_base(methods: Sequence[Row]) -> dict[str, list[Row]]:
    """The methods that can be compared: those on one base model, at one image size."""
    groups: dict[str, list[Row]] = {}
    for method in methods:
        groups.setdefault(_base_of(method), []).append(method)
    return groups


def tables_of(results: dict[str, Any]) -> dict[str, list[Row]]:
    """The measures and the costs for people to read, by heading."""
    groups = by_base(results["methods"])
    return {
        f"{base}: {heading}" if len(groups) > 1 else heading: rows
        for base, methods in groups.items()
        for heading, rows in _tables(methods).items()
    }


def _base_of(method: Row) -> str:
    run = method["runs"][0]
    return f"{run['base']['name']} at {run['config']['image_size']} px"


def _tables(methods: list[Row]) -> dict[str, list[Row]]:
    columns = _columns(methods)
    across = [name for name in columns if name.startswith("on ") or name.endswith(" transfer")]
    parts = {
        "Results, in percent": [name for name in columns if name not in (*across, *COSTS)],
        "Each data set among its own classes, in percent": across,
        "Costs": [name for name in COSTS if name in columns],
    }
    return {heading: _table(methods, names, _text) for heading, names in parts.items() if names}


def _columns(methods: list[Row]) -> list[str]:
    fullest_first = sorted((method["summary"] for method in methods), key=len, reverse=True)
    return list(dict.fromkeys(name for summary in fullest_first for name in summary))


def _table(methods: list[Row], columns: list[str], cell: Callable[[str, dict[str, Any]], Any]) -> list[Row]:
    return [
        {"method": method["name"], "classifier": method["classifier"], "seeds": len(method["runs"])}
        | {name: cell(name, method["summary"][name]) if name in method["summary"] else None for name in columns}
        for method in methods
    ]


def _text(name: str, spread: dict[str, Any]) -> str:
    if name in COSTS:
        return format(spread["mean"], COSTS[name])
    return " ± ".join(f"{100 * value:z.1f}" for value in spread.values() if value is not None)
