"""The results as rows, for the terminal, the page and CSV."""

from collections.abc import Callable, Sequence
from typing import Any

from .labels import COST_FORMATS, base_label, by_base, labelled_spreads
from .results import MethodResult, Results
from .summary import Spread

Row = dict[str, Any]  # cells by their column's label


def means_of(results: Results) -> list[Row]:
    """A row of numbers for each method."""
    columns = _columns(results.methods)
    rows = []
    for method in results.methods:
        row = _row(method, columns, lambda label, spread: spread.mean)
        row["base"] = base_label(method)
        rows.append(row)
    return rows


def tables_of(results: Results) -> dict[str, list[Row]]:
    """The measures and the costs for people to read, by heading."""
    groups = by_base(results.methods)
    tables = {}
    for base, methods in groups.items():
        prefix = f"{base}: " if len(groups) > 1 else ""
        for heading, columns in _columns_by_heading(methods).items():
            if columns:
                tables[prefix + heading] = [_row(method, columns, _text) for method in methods]
    return tables


def _columns_by_heading(methods: Sequence[MethodResult]) -> dict[str, list[str]]:
    columns = _columns(methods)
    across = [label for label in columns if label.startswith("on ") or label.endswith(" transfer")]
    costs = [label for label in COST_FORMATS if label in columns]
    measures = [label for label in columns if label not in across and label not in costs]
    return {
        "Results, in percent": measures,
        "Each data set among its own classes, in percent": across,
        "Costs": costs,
    }


def _columns(methods: Sequence[MethodResult]) -> list[str]:
    summaries = [labelled_spreads(method) for method in methods]
    fullest_first = sorted(summaries, key=len, reverse=True)
    labels = [label for summary in fullest_first for label in summary]
    return list(dict.fromkeys(labels))


def _row(method: MethodResult, columns: Sequence[str], cell: Callable[[str, Spread], Any]) -> Row:
    spreads = labelled_spreads(method)
    row: Row = {"method": method.name, "classifier": method.classifier, "seeds": len(method.runs)}
    for label in columns:
        row[label] = cell(label, spreads[label]) if label in spreads else None
    return row


def _text(label: str, spread: Spread) -> str:
    if label in COST_FORMATS:
        return format(spread.mean, COST_FORMATS[label])
    mean = f"{100 * spread.mean:z.1f}"
    if spread.deviation is None:
        return mean
    return f"{mean} ± {100 * spread.deviation:z.1f}"
