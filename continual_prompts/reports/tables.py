"""A benchmark's results as rows, for the terminal, the page and CSV."""

from collections.abc import Callable, Sequence
from typing import Any

from .results import MethodResult

Row = dict[str, Any]  # cells by their column's label

_COST_FORMATS = {
    "epochs": ".3g",
    "learning (F)": ".2f",
    "prediction (F)": ".2f",
    "bytes per task": ",.0f",
    "shared bytes": ",.0f",
}


def means_of(methods: Sequence[MethodResult]) -> list[Row]:
    """A row of numbers for each method."""
    columns = _columns(methods)
    return [_row(method, columns, lambda label, spread: spread["mean"]) | {"base": method.base} for method in methods]


def tables_of(methods: Sequence[MethodResult]) -> dict[str, list[Row]]:
    """The measures and the costs for people to read, by heading."""
    groups = by_base(methods)
    tables = {}
    for base, group in groups.items():
        prefix = f"{base}: " if len(groups) > 1 else ""
        for heading, columns in _by_heading(_columns(group)).items():
            if columns:
                tables[prefix + heading] = [_row(method, columns, _text) for method in group]
    return tables


def by_base(methods: Sequence[MethodResult]) -> dict[str, list[MethodResult]]:
    bases = dict.fromkeys(method.base for method in methods)
    return {base: [method for method in methods if method.base == base] for base in bases}


def data_label(methods: Sequence[MethodResult]) -> str:
    """Each data set with its number of test images."""
    parts = []
    for name in methods[0].runs[0].test_images:
        counts = sorted({run.test_images[name] for method in methods for run in method.runs})
        size = f"{counts[0]:,} to {counts[-1]:,} test images, by seed" if counts[1:] else f"{counts[0]:,} test images"
        parts.append(f"{name} ({size})")
    return ", then ".join(parts)


def _columns(methods: Sequence[MethodResult]) -> list[str]:
    labels = [[label for label, spread in method.summary.items() if spread] for method in methods]
    fullest_first = sorted(labels, key=len, reverse=True)
    return list(dict.fromkeys(label for own in fullest_first for label in own))


def _by_heading(columns: Sequence[str]) -> dict[str, list[str]]:
    across = [label for label in columns if label.startswith("on ") or label.endswith(" transfer")]
    costs = [label for label in _COST_FORMATS if label in columns]
    return {
        "Results, in percent": [label for label in columns if label not in across + costs],
        "Each data set among its own classes, in percent": across,
        "Costs": costs,
    }


def _row(method: MethodResult, columns: Sequence[str], cell: Callable[[str, dict[str, Any]], Any]) -> Row:
    cells = {label: cell(label, spread) for label, spread in method.summary.items() if spread}
    names = {"method": method.name, "classifier": method.classifier, "seeds": len(method.runs)}
    return names | {label: cells.get(label) for label in columns}


def _text(label: str, spread: dict[str, Any]) -> str:
    if label in _COST_FORMATS:
        return format(spread["mean"], _COST_FORMATS[label])
    return " ± ".join(f"{100 * value:z.1f}" for value in spread.values() if value is not None)
