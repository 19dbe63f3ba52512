"""Curves and heat maps in one style."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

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
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), _RULE),
}
_LABELLED_CELLS = 10  # a wider matrix has no room for numbers


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        yield


def as_svg(figure: Figure) -> bytes:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def pen(index: int) -> dict[str, str]:
    """The look of the line with this number."""
    lap, place = divmod(index, len(_COLOURS))
    return {"color": _COLOURS[place], **_LINES[lap % len(_LINES)]}


def panels(titles: Sequence[tuple[str, str]], width: float = 3.2) -> tuple[Figure, list[Any]]:
    """A grid of axes, each under a title and a subtitle."""
    columns = min(len(titles), 3 if len(titles) in (5, 6, 9) else 4)
    rows = math.ceil(len(titles) / columns)
    figure = Figure((width * columns, 3.3 * rows), layout="constrained")
    grid = []
    for place, (title, subtitle) in enumerate(titles, start=1):
        text = f"{textwrap.fill(title, 34)}\n{subtitle}"
        grid.append(figure.add_subplot(rows, columns, place, title=text))
    return figure, grid


def curve(axes: Any, values: np.ndarray, label: str, look: dict[str, str]) -> None:
    """The mean of `values` [seeds, tasks], in a band of one standard deviation."""
    tasks = np.arange(values.shape[1]) + 1
    mean = values.mean(axis=0)
    axes.plot(tasks, mean, **look)
    if len(values) > 1:
        deviation = values.std(axis=0, ddof=1)
        axes.fill_between(tasks, mean - deviation, mean + deviation, color=look["color"], alpha=0.15, linewidth=0)
    axes.set(xlabel="tasks learned", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.grid(visible=True, axis="y", alpha=0.4)


def legend_beside(axes: Any, names: Sequence[str], title: str) -> None:
    """It widens the picture, so that long names never squeeze the axes."""
    names = [textwrap.fill(name, 60) for name in names]
    axes.legend(axes.lines, names, title=title, alignment="left", loc="upper left", bbox_to_anchor=(1.02, 1))


def heatmap(axes: Any, percent: np.ndarray, across: str, down: str, first_column: int = 1) -> None:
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


def task_matrices(titles: Sequence[tuple[str, str]], matrices: Sequence[np.ndarray], across: str, down: str) -> Figure:
    """Heat maps of percentages, with numbers in the cells or else one colour bar."""
    figure, grid = panels(titles)
    for axes, percent in zip(grid, matrices, strict=True):
        heatmap(axes, percent, across, down)
        if len(percent) <= _LABELLED_CELLS:
            _write_numbers(axes, percent)
    if max(map(len, matrices)) > _LABELLED_CELLS:
        figure.colorbar(grid[0].collections[0], ax=grid, location="top", shrink=0.3, aspect=30, pad=0.05, format="%d%%")
    return figure


def _write_numbers(axes: Any, percent: np.ndarray) -> None:
    size = 7 if len(percent) > 5 else 9
    filled = np.ma.masked_invalid(percent)
    for (row, column), value in np.ma.ndenumerate(filled):
        colour = "white" if value > 62 else _INK
        axes.text(column + 1, row + 1, f"{value:.0f}", ha="center", va="center", size=size, color=colour)
