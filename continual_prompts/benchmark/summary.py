"""From a run's stages to the figures that papers report, and their spread over seeds."""

import statistics
from collections.abc import Callable
from typing import Any

from ..metrics import forgetting

BATCH_VOTING = "batch voting (leaks the task)"
COSTS = {"learning (F)": ".2f", "prediction (F)": ".2f", "bytes per task": ",.0f", "shared bytes": ",.0f"}  # formats

Row = dict[str, Any]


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


def costs_of(run: dict[str, Any]) -> dict[str, float]:
    """Learning is over all tasks, and prediction after the last."""

    def in_f(work: str, stages: list[dict[str, Any]]) -> float | None:
        if not (timings := [stage[work] for stage in stages if work in stage]):
            return None
        return sum(timing["seconds"] for timing in timings) / sum(timing["plain_seconds"] for timing in timings)

    costs = {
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
    return _table(results["methods"], _columns(results["methods"]), lambda name, spread: spread["mean"])


def tables_of(results: dict[str, Any]) -> dict[str, list[Row]]:
    """The measures and the costs for people to read, by heading. Only methods on one base model share a table."""
    by_base: dict[str, list[Row]] = {}
    for method in results["methods"]:
        by_base.setdefault(method["runs"][0]["base"]["name"], []).append(method)
    return {
        f"{base}: {heading}" if len(by_base) > 1 else heading: rows
        for base, methods in by_base.items()
        for heading, rows in _tables(methods).items()
    }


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
