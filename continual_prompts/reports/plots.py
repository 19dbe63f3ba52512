"""The pictures of the pages. The templates hold their captions."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from ..evaluation.report import Coverage
from .results import MethodResult, RunResult
from .tables import by_base

Methods = Sequence[MethodResult]
Pen = dict[str, Any]  # the look of a line

_INK = "#1c2430"
_RULE = "#b6bec9"
_COLOURS = ["#2563eb", "#ea7317", "#109e73", "#d1345b", "#8b5cf6", "#64748b", "#7c4a12"]
_LINES = [{"linestyle": "-", "marker": "o"}, {"linestyle": "--", "marker": "s"}, {"linestyle": "-.", "marker": "^"}]
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # people's names for things stay text
    "svg.fonttype": "none",
    "svg.hashsalt": "continual-prompts",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.w_pad": 0.1,
    "figure.constrained_layout.h_pad": 0.08,
    "grid.alpha": 0.4,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), _RULE),
}
_LABELLED_CELLS = 10  # a wider matrix has no room for numbers


class Picture(NamedTuple):
    methods: Methods  # which it shows
    svg: str


def coverage_svg(points: Sequence[Coverage], calibrated: Coverage | None) -> str:
    return _as_svg(_coverage, points, calibrated)


def benchmark_pictures(methods: Methods) -> dict[str, Picture]:
    """Each picture that applies to some of the methods, by its file's name."""
    pens = {method.name: _pen(index) for index, method in enumerate(methods)}  # the same in every picture
    sequential = [method for method in methods if len(method.runs[0].stages) > 1]

    def having(field: str) -> Methods:
        return [method for method in sequential if getattr(method.runs[0].stages[0], field, None)]

    kinds: dict[str, tuple[Callable[[Methods], Figure], Methods]] = {
        "accuracy": (partial(_accuracy, pens=pens), methods if sequential else []),
        "matrix": (_matrices, sequential),
        "confusion": (_confusions, sequential),
        "gates": (_gates, having("gates")),
        "diversity": (partial(_diversity, pens=pens), having("diversity")),
        "classifiers": (_classifiers, having("per_classifier")),
    }
    return {name: Picture(shown, _as_svg(draw, shown)) for name, (draw, shown) in kinds.items() if shown}


def _coverage(points: Sequence[Coverage], calibrated: Coverage | None) -> Figure:
    figure = Figure((6.4, 3))
    axes = figure.add_subplot(xlabel="images that get a label", ylabel="labels that are wrong", xlim=(0, 1))
    shown = [(point.coverage, point.error) for point in points if point.coverage >= 0.05]  # a handful would show luck
    axes.plot(*np.transpose(shown), markevery=[-1], clip_on=False, **_pen(0))
    if calibrated:
        place = (calibrated.coverage, calibrated.error)
        axes.plot(*place, markersize=7, clip_on=False, **_pen(1))
        axes.annotate("saved threshold", place, (0, 7), textcoords="offset points", ha="center", color=_COLOURS[1])
    axes.set_ylim(0, np.clip(axes.get_ylim()[1] if axes.dataLim.ymax else 0, 0.02, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y")
    return figure


def _accuracy(methods: Methods, pens: Mapping[str, Pen]) -> Figure:
    task_count = max(len(method.runs[0].stages) for method in methods)
    groups = by_base(methods)
    heights = [max(3.8, 0.36 * len(group)) for group in groups.values()]
    figure = Figure((7, sum(heights)))
    grid = figure.subplots(len(groups), squeeze=False, height_ratios=heights, gridspec_kw={"hspace": 0.3})
    for (base, group), (axes,) in zip(groups.items(), grid, strict=True):
        names = []
        for method in sorted(group, key=lambda one: -one.summary["final accuracy"]["mean"]):  # as the curves end
            values = 100 * _by_seed(method, lambda stage: stage.accuracy)
            look = pens[method.name]
            if method.joint:
                values = values.repeat(task_count, axis=1)
                look = look | {"linestyle": ":", "marker": ""}
            _curve(axes, values, "accuracy (%)", look)
            names.append(textwrap.fill(f"{values[:, -1].mean():.1f}% {', '.join(_title(method))}", 60))
        axes.set_title(base, loc="left")
        # Beside the axes it widens the picture, so that long names never squeeze them.
        axes.legend(
            axes.lines, names, title="After the last task", alignment="left", loc="upper left", bbox_to_anchor=(1.02, 1)
        )
    return figure


def _matrices(methods: Methods) -> Figure:
    matrices = [100 * np.mean([_accuracy_matrix(run) for run in method.runs], axis=0) for method in methods]
    return _task_matrices(methods, matrices, "tested task", "after task")


def _confusions(methods: Methods) -> Figure:
    counts = [np.sum([run.stages[-1].task_confusion for run in method.runs], axis=0) for method in methods]
    matrices = [100 * count / count.sum(axis=1, keepdims=True) for count in counts]
    return _task_matrices(methods, matrices, "picked task", "true task")


def _gates(methods: Methods) -> Figure:
    figure = _panels(methods)
    for method, axes in zip(methods, figure.axes, strict=True):
        _heatmap(axes, 100 * _by_seed(method, lambda stage: stage.gates).mean(axis=0), "layer", "task", first_column=0)
    return figure


def _diversity(methods: Methods, pens: Mapping[str, Pen]) -> Figure:
    compares_runs = sum(len(method.runs) for method in methods) > 1  # one run would be a lone dot
    measures = ["final accuracy", "forgetting"] if compares_runs else []
    figure = Figure((10 if compares_runs else 4.4, 2.8))
    over_tasks, *against = figure.subplots(1, 1 + len(measures), squeeze=False, gridspec_kw={"wspace": 0.35})[0]
    for method in methods:
        norms = np.array([_mean_norms(run.stages) for run in method.runs])
        _curve(over_tasks, norms, "nuclear norm", pens[method.name])
        for measure, axes in zip(measures, against, strict=True):
            dots = pens[method.name] | {"linestyle": "none", "markersize": 6}
            axes.plot(norms[:, -1], [100 * run.measures[measure] for run in method.runs], **dots)
            axes.set(xlabel="nuclear norm at the end", ylabel=f"{measure} (%)")
            axes.locator_params(axis="x", nbins=4)
    names = [", ".join(_title(method)) for method in methods]
    over_tasks.legend(over_tasks.lines, names, ncols=2, loc="upper left", bbox_to_anchor=(0, -0.22))
    return figure


def _classifiers(methods: Methods) -> Figure:
    figure = _panels(methods, width=4.4)
    for method, axes in zip(methods, figure.axes, strict=True):
        values = _by_seed(method, lambda stage: [stage.accuracy, *stage.per_classifier.values()])
        for index, part in enumerate(np.moveaxis(values, -1, 0)):
            _curve(axes, 100 * part, "accuracy (%)", _pen(index))
        axes.legend(axes.lines, ["together", *method.runs[0].stages[0].per_classifier])
    return figure


def _by_seed(method: MethodResult, read: Callable[[Any], Any]) -> np.ndarray:
    """What is read from each stage, as [seeds, tasks, ...]."""
    return np.array([[read(stage) for stage in run.stages] for run in method.runs], dtype=float)


def _accuracy_matrix(run: RunResult) -> list[list[float]]:
    """[after task][tested task], with NaN for the tasks that are still to come."""
    return [stage.per_task + [np.nan] * (len(run.stages) - len(stage.per_task)) for stage in run.stages]


def _mean_norms(stages: Sequence[Any]) -> list[float]:
    """After each task: the prompts' norms, each weighed by how often it was picked."""
    norms = [stage.diversity for stage in stages]
    picks = [np.sum(stage.task_confusion, axis=0) for stage in stages]
    return [np.average(norms[: len(counts)], weights=counts) for counts in picks]


def _title(method: MethodResult) -> tuple[str, str]:
    """Its name and its classifier. scikit-learn's row is "paper" too, though it has none."""
    return method.name, "its own classifier" if method.classifier == "paper" else f"{method.classifier} classifier"


def _as_svg(draw: Callable[..., Figure], *arguments: Any) -> str:
    """What `draw` makes of the `arguments`, in our style whatever the user's matplotlibrc says."""
    svg = io.StringIO()
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        draw(*arguments).savefig(svg, format="svg", bbox_inches="tight", metadata=no_metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]  # without the XML prologue, so that a page can hold it


def _pen(index: int) -> Pen:
    lap, place = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[place], **_LINES[lap % len(_LINES)]}


def _panels(methods: Methods, width: float = 3.2) -> Figure:
    """A grid of axes, one for each method."""
    columns = min(len(methods), 3 if len(methods) in (5, 6, 9) else 4)
    rows = math.ceil(len(methods) / columns)
    figure = Figure((width * columns, 3.3 * rows), layout="constrained")
    for place, (title, subtitle) in enumerate(map(_title, methods), start=1):
        figure.add_subplot(rows, columns, place, title=f"{textwrap.fill(title, 34)}\n{subtitle}")
    return figure


def _curve(axes: Any, values: np.ndarray, label: str, look: Pen) -> None:
    """The mean of `values` [seeds, tasks], in a band of one standard deviation."""
    tasks = np.arange(values.shape[1]) + 1
    mean = values.mean(axis=0)
    axes.plot(tasks, mean, **look)
    if len(values) > 1:
        deviation = values.std(axis=0, ddof=1)
        axes.fill_between(tasks, mean - deviation, mean + deviation, color=look["color"], alpha=0.15, linewidth=0)
    axes.set(xlabel="tasks learned", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(visible=True, axis="y")


def _heatmap(axes: Any, percent: np.ndarray, across: str, down: str, first_column: int = 1) -> None:
    rows, columns = percent.shape
    x_edges = np.arange(columns + 1) + first_column - 0.5
    y_edges = np.arange(rows + 1) + 0.5
    axes.pcolormesh(
        x_edges, y_edges, percent, cmap="Blues", vmin=0, vmax=100, edgecolors="white", linewidth=4 / columns
    )
    axes.set(xlabel=across, ylabel=down, ylim=(rows + 0.5, 0.5), frame_on=False)
    axes.tick_params(length=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 5, 10]))


def _task_matrices(methods: Methods, matrices: Sequence[np.ndarray], across: str, down: str) -> Figure:
    """Heat maps of percentages, with numbers in the cells or else one colour bar."""
    figure = _panels(methods)
    grid = figure.axes
    for axes, percent in zip(grid, matrices, strict=True):
        _heatmap(axes, percent, across, down)
        if len(percent) <= _LABELLED_CELLS:
            size = 7 if len(percent) > 5 else 9
            for (row, column), value in np.ma.ndenumerate(np.ma.masked_invalid(percent)):
                colour = "white" if value > 62 else _INK
                axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", size=size, color=colour)
    if max(map(len, matrices)) > _LABELLED_CELLS:
        figure.colorbar(grid[0].collections[0], ax=grid, location="top", shrink=0.3, aspect=30, pad=0.05, format="%d%%")
    return figure
