"""The report's pictures."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator

Method = dict[str, Any]  # one of the results' "methods"

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # people's names for things stay text
    "svg.fonttype": "none",
    "svg.hashsalt": "continual-prompts",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * matplotlib.rcParamsDefault["axes.prop_cycle"],
}
_LABELLED_CELLS = 10  # a wider matrix has no room for numbers


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    svg: bytes


def pictures(methods: Sequence[Method]) -> Iterator[Picture]:
    """Each picture that applies to some of the methods."""
    sequential = [method for method in methods if len(method["runs"][0]["stages"]) > 1]

    def having(fact: str) -> list[Method]:
        return [method for method in sequential if method["runs"][0]["stages"][0].get(fact)]

    kinds: list[tuple[str, str, Callable[[Sequence[Method]], Figure], Sequence[Method]]] = [
        ("accuracy", "Accuracy over tasks", _accuracy, methods if sequential else []),
        ("matrix", "Accuracy matrix", _matrices, sequential),
        ("confusion", "Confusion between tasks", _confusions, sequential),
        ("gates", "Gates by layer and task", _gates, having("gates")),
        ("diversity", "Prompt diversity", _diversity, having("diversity")),
        ("classifiers", "Partial classifiers", _classifiers, having("per_classifier")),
    ]
    for name, title, draw, shown in kinds:
        if shown:
            with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
                draw(shown).savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
            yield Picture(name, title, draw.__doc__ or "", svg.getvalue())


def _accuracy(methods: Sequence[Method]) -> Figure:
    """On all classes taught so far. A band is one standard deviation over seeds, and a flat line is joint training."""
    figure = Figure((8, 3.6), layout="constrained")
    axes, length = figure.subplots(), max(len(method["runs"][0]["stages"]) for method in methods)
    for method in methods:
        values = 100 * _by_seed(method, lambda stage: stage["accuracy"])
        _curve(axes, values.repeat(length, axis=1) if method["joint"] else values, "accuracy (%)")
    _legend(figure, axes, [_title(method, " ") for method in methods])
    return figure


def _matrices(methods: Sequence[Method]) -> Figure:
    """Each task's accuracy in percent, among all classes taught so far. Means over seeds."""
    figure, panels = _panels(methods)
    for method, axes in panels:
        matrices = [_square([stage["per_task"] for stage in run["stages"]]) for run in method["runs"]]
        _heatmap(axes, 100 * np.mean(matrices, axis=0), "tested task", "after task")
    return figure


def _confusions(methods: Sequence[Method]) -> Figure:
    """After the last task, in percent of each task's images: the task whose key was picked, or else the answer's."""
    figure, panels = _panels(methods)
    for method, axes in panels:
        counts = np.sum([run["stages"][-1]["task_confusion"] for run in method["runs"]], axis=0)
        _heatmap(axes, 100 * counts / counts.sum(axis=1, keepdims=True), "picked task", "true task")
    return figure


def _gates(methods: Sequence[Method]) -> Figure:
    """A dark cell is a layer that takes the task's prompt. With several seeds, the shade is the share of them."""
    figure, panels = _panels(methods)
    for method, axes in panels:
        gates = _by_seed(method, lambda stage: stage["gates"]).mean(axis=0)
        _heatmap(axes, 100 * gates, "layer", "task", first_column=0, labelled=False)
    return figure


def _diversity(methods: Sequence[Method]) -> Figure:
    """The nuclear norm of the picked task's prompt in the last layer, averaged over test images. A dot is one seed."""
    figure = Figure((10, 3), layout="constrained")
    over_tasks, *against = figure.subplots(1, 3)
    for method in methods:
        norms = np.array([_mean_norms(run["stages"]) for run in method["runs"]])
        _curve(over_tasks, norms, "nuclear norm")
        for axes, measure in zip(against, ("final accuracy", "forgetting"), strict=True):
            axes.plot(norms[:, -1], [100 * run["measures"][measure] for run in method["runs"]], "o", linestyle="none")
            axes.set(xlabel="nuclear norm at the end", ylabel=f"{measure} (%)")
    _legend(figure, over_tasks, [_title(method, " ") for method in methods])
    return figure


def _classifiers(methods: Sequence[Method]) -> Figure:
    """The accuracy of each part of a classifier alone, such as ProTPS's vision and text, and of the parts together."""
    figure, panels = _panels(methods)
    for method, axes in panels:
        names = [*method["runs"][0]["stages"][0]["per_classifier"], "together"]
        values = _by_seed(method, lambda stage: [*stage["per_classifier"].values(), stage["accuracy"]])
        for part in np.moveaxis(values, -1, 0):
            _curve(axes, 100 * part, "accuracy (%)")
        axes.legend(axes.lines, names, frameon=False)
    return figure


def _mean_norms(stages: list[dict[str, Any]]) -> list[float]:
    picks = (np.sum(stage["task_confusion"], axis=0) for stage in stages)
    return [np.average([stage["diversity"] for stage in stages[: len(counts)]], weights=counts) for counts in picks]


def _square(triangle: list[list[float]]) -> list[list[float]]:
    return [row + [math.nan] * (len(triangle) - len(row)) for row in triangle]


def _by_seed(method: Method, read: Callable[[dict[str, Any]], Any]) -> np.ndarray:
    """[seeds, tasks, ...]"""
    return np.array([[read(stage) for stage in run["stages"]] for run in method["runs"]], dtype=float)


def _title(method: Method, separator: str) -> str:
    return f"{method['name']}{separator}({method['classifier']} classifier)"


def _panels(methods: Sequence[Method]) -> tuple[Figure, list[tuple[Method, Any]]]:
    columns = min(3, len(methods))
    rows = math.ceil(len(methods) / columns)
    figure = Figure((3.4 * columns, 3.3 * rows), layout="constrained")
    panels = [figure.add_subplot(rows, columns, place, title=_title(one, "\n")) for place, one in enumerate(methods, 1)]
    return figure, list(zip(methods, panels, strict=True))


def _curve(axes: Any, values: np.ndarray, label: str) -> None:
    tasks, mean = np.arange(values.shape[1]) + 1, values.mean(axis=0)
    (line,) = axes.plot(tasks, mean, marker=".")
    if len(values) > 1:
        deviation = values.std(axis=0, ddof=1)
        axes.fill_between(tasks, mean - deviation, mean + deviation, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="tasks learned", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(visible=True, axis="y", alpha=0.3)


def _legend(figure: Figure, axes: Any, names: list[str]) -> None:
    figure.legend(axes.lines, names, loc="outside right center", frameon=False)


def _heatmap(
    axes: Any, percent: np.ndarray, across: str, down: str, *, first_column: int = 1, labelled: bool = True
) -> None:
    rows, columns = percent.shape
    edges = (np.arange(columns + 1) + first_column - 0.5, np.arange(rows + 1) + 0.5)
    mesh = axes.pcolormesh(*edges, percent, cmap="Blues", vmin=0, vmax=100, edgecolors="white", linewidth=4 / columns)
    axes.set(xlabel=across, ylabel=down, ylim=(rows + 0.5, 0.5))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True))
    if labelled and columns > _LABELLED_CELLS:
        axes.figure.colorbar(mesh)
    elif labelled:
        for (row, column), value in np.ndenumerate(percent):
            if not np.isnan(value):
                colour = "white" if value > 55 else "black"
                axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", size=7, color=colour)
