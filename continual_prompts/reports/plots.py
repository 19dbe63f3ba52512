"""The report's pictures. Each function's docstring is its picture's caption."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .drawing import as_svg, curve, heatmap, legend_beside, panels, pen, styled, task_matrices
from .summary import by_base

Method = dict[str, Any]  # one of the results' "methods", and the "pen" that draws it in every picture


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    svg: bytes


def pictures(methods: Sequence[Method]) -> Iterator[Picture]:
    """Each picture that applies to some of the methods."""
    methods = [method | {"pen": pen(index)} for index, method in enumerate(methods)]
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
            with styled():
                svg = as_svg(draw(shown))
            yield Picture(name, title, draw.__doc__ or "", svg)


def _accuracy(methods: Sequence[Method]) -> Figure:
    """On all classes taught so far. A band is one standard deviation over seeds, and a dotted line joint training."""
    groups = by_base(methods)
    heights = [max(3.8, 0.36 * len(group)) for group in groups.values()]
    figure = Figure((7, sum(heights)))
    grid = figure.subplots(len(groups), squeeze=False, height_ratios=heights, gridspec_kw={"hspace": 0.3})
    for (base, group), (axes,) in zip(groups.items(), grid, strict=True):
        axes.set_title(base, loc="left")
        _accuracy_curves(axes, group)
    return figure


def _accuracy_curves(axes: Axes, methods: Sequence[Method]) -> None:
    length = max(len(method["runs"][0]["stages"]) for method in methods)
    methods = sorted(methods, key=_final_accuracy, reverse=True)  # as the curves end
    for method in methods:
        values = 100 * _by_seed(method, lambda stage: stage["accuracy"])
        look = method["pen"]
        if method["joint"]:
            values = values.repeat(length, axis=1)
            look = look | {"linestyle": ":", "marker": ""}
        curve(axes, values, "accuracy (%)", look)
    names = [f"{_final_accuracy(method):.1f}% {_label(method)}" for method in methods]
    legend_beside(axes, names, "After the last task")


def _matrices(methods: Sequence[Method]) -> Figure:
    """Each task's accuracy in percent, among all classes taught so far. Means over seeds."""

    def matrix(stages: list[dict[str, Any]]) -> list[list[float]]:
        return [stage["per_task"] + [math.nan] * (len(stages) - len(stage["per_task"])) for stage in stages]

    means = [100 * np.mean([matrix(run["stages"]) for run in method["runs"]], axis=0) for method in methods]
    return task_matrices(_titles(methods), means, "tested task", "after task")


def _confusions(methods: Sequence[Method]) -> Figure:
    """After the last task, in percent of each task's images: the picked key's task, or else the answer's latest."""
    counts = (np.sum([run["stages"][-1]["task_confusion"] for run in method["runs"]], axis=0) for method in methods)
    shares = [100 * one / one.sum(axis=1, keepdims=True) for one in counts]
    return task_matrices(_titles(methods), shares, "picked task", "true task")


def _gates(methods: Sequence[Method]) -> Figure:
    """A dark cell is a layer that takes the task's prompt. With several seeds, the shade is the share of them."""
    figure, grid = panels(_titles(methods))
    for method, axes in zip(methods, grid, strict=True):
        heatmap(axes, 100 * _by_seed(method, lambda stage: stage["gates"]).mean(axis=0), "layer", "task", 0)
    return figure


def _diversity(methods: Sequence[Method]) -> Figure:
    """The nuclear norm of the picked task's prompt in the last layer, averaged over test images. A dot is one seed."""
    figure = Figure((10, 2.8))
    over_tasks, *against = figure.subplots(1, 3, gridspec_kw={"wspace": 0.35})
    for method in methods:
        norms = np.array([_mean_norms(run["stages"]) for run in method["runs"]])
        curve(over_tasks, norms, "nuclear norm", method["pen"])
        for axes, measure in zip(against, ("final accuracy", "forgetting"), strict=True):
            values = [100 * run["measures"][measure] for run in method["runs"]]
            axes.plot(norms[:, -1], values, **method["pen"] | {"linestyle": "none", "markersize": 6})
            axes.set(xlabel="nuclear norm at the end", ylabel=f"{measure} (%)")
            axes.locator_params(axis="x", nbins=4)
    names = [_label(method) for method in methods]
    over_tasks.legend(over_tasks.lines, names, ncols=2, loc="upper left", bbox_to_anchor=(0, -0.22))
    return figure


def _classifiers(methods: Sequence[Method]) -> Figure:
    """The accuracy of each part of a classifier alone, such as ProTPS's vision and text, and of the parts together."""
    figure, grid = panels(_titles(methods), width=4.4)
    for method, axes in zip(methods, grid, strict=True):
        values = _by_seed(method, lambda stage: [stage["accuracy"], *stage["per_classifier"].values()])
        for index, part in enumerate(np.moveaxis(values, -1, 0)):
            curve(axes, 100 * part, "accuracy (%)", pen(index))
        axes.legend(axes.lines, ["together", *method["runs"][0]["stages"][0]["per_classifier"]])
    return figure


def _mean_norms(stages: list[dict[str, Any]]) -> list[float]:
    picks = (np.sum(stage["task_confusion"], axis=0) for stage in stages)
    return [np.average([stage["diversity"] for stage in stages[: len(counts)]], weights=counts) for counts in picks]


def _by_seed(method: Method, read: Callable[[dict[str, Any]], Any]) -> np.ndarray:
    """[seeds, tasks, ...]"""
    return np.array([[read(stage) for stage in run["stages"]] for run in method["runs"]], dtype=float)


def _final_accuracy(method: Method) -> float:
    return 100 * _by_seed(method, lambda stage: stage["accuracy"])[:, -1].mean()


def _label(method: Method) -> str:
    return f"{method['name']}, {method['classifier']} classifier"


def _titles(methods: Sequence[Method]) -> list[tuple[str, str]]:
    return [(method["name"], f"{method['classifier']} classifier") for method in methods]
