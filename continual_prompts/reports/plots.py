"""The report's pictures. Each function's docstring is its picture's caption."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .drawing import as_svg, curve, heatmap, legend_beside, panels, pen, styled, task_matrices
from .labels import base_label, by_base
from .results import MethodResult, Stage


@dataclass(frozen=True)
class _Series:
    """A method, and the pen that draws it in every picture."""

    result: MethodResult
    pen: dict[str, str]

    @property
    def first_stages(self) -> list[Stage]:
        """Of the first seed, which has the same tasks and facts as the others."""
        return self.result.runs[0].stages

    @property
    def label(self) -> str:
        return f"{self.result.name}, {self.classifier}"

    @property
    def classifier(self) -> str:
        """scikit-learn's row is "paper" too, though it has none."""
        return "its own classifier" if self.result.classifier == "paper" else f"{self.result.classifier} classifier"

    @property
    def final_percent(self) -> float:
        return 100 * self.accuracies()[:, -1].mean()

    def accuracies(self) -> np.ndarray:
        return self.by_seed(lambda stage: stage.evaluation.accuracy)

    def by_seed(self, read: Callable[[Stage], Any]) -> np.ndarray:
        """[seeds, tasks, ...]"""
        values = [[read(stage) for stage in run.stages] for run in self.result.runs]
        return np.array(values, dtype=float)


class Picture(NamedTuple):
    name: str
    title: str
    caption: str
    svg: bytes


def pictures(results: Sequence[MethodResult]) -> Iterator[Picture]:
    """Each picture that applies to some of the methods."""
    methods = [_Series(result, pen(index)) for index, result in enumerate(results)]
    sequential = [method for method in methods if len(method.first_stages) > 1]
    with_gates = [method for method in sequential if method.first_stages[0].facts.get("gates")]
    with_diversity = [method for method in sequential if method.first_stages[0].facts.get("diversity")]
    with_parts = [method for method in sequential if method.first_stages[0].evaluation.per_classifier]
    kinds: list[tuple[str, str, Callable[[Sequence[_Series]], Figure], Sequence[_Series]]] = [
        ("accuracy", "Accuracy over tasks", _accuracy, methods if sequential else []),
        ("matrix", "Accuracy matrix", _matrices, sequential),
        ("confusion", "Confusion between tasks", _confusions, sequential),
        ("gates", "Gates by layer and task", _gates, with_gates),
        ("diversity", "Prompt diversity", _diversity, with_diversity),
        ("classifiers", "Partial classifiers", _classifiers, with_parts),
    ]
    for name, title, draw, shown in kinds:
        if shown:
            with styled():
                svg = as_svg(draw(shown))
            yield Picture(name, title, draw.__doc__ or "", svg)


def _accuracy(methods: Sequence[_Series]) -> Figure:
    """On all classes taught so far. A band is one standard deviation over seeds, and a dotted line joint training."""
    groups = by_base([method.result for method in methods])
    heights = [max(3.8, 0.36 * len(group)) for group in groups.values()]
    figure = Figure((7, sum(heights)))
    grid = figure.subplots(len(groups), squeeze=False, height_ratios=heights, gridspec_kw={"hspace": 0.3})
    for base, (axes,) in zip(groups, grid, strict=True):
        axes.set_title(base, loc="left")
        on_base = [method for method in methods if base_label(method.result) == base]
        _accuracy_curves(axes, on_base)
    return figure


def _accuracy_curves(axes: Axes, methods: Sequence[_Series]) -> None:
    length = max(len(method.first_stages) for method in methods)
    methods = sorted(methods, key=lambda method: method.final_percent, reverse=True)  # as the curves end
    for method in methods:
        values = 100 * method.accuracies()
        look = method.pen
        if method.result.joint:
            values = values.repeat(length, axis=1)
            look = look | {"linestyle": ":", "marker": ""}
        curve(axes, values, "accuracy (%)", look)
    names = [f"{method.final_percent:.1f}% {method.label}" for method in methods]
    legend_beside(axes, names, "After the last task")


def _matrices(methods: Sequence[_Series]) -> Figure:
    """Each task's accuracy in percent, among all classes taught so far. Means over seeds."""
    means = []
    for method in methods:
        matrices = [_accuracy_matrix(run.stages) for run in method.result.runs]
        means.append(100 * np.mean(matrices, axis=0))
    return task_matrices(_titles(methods), means, "tested task", "after task")


def _confusions(methods: Sequence[_Series]) -> Figure:
    """After the last task, in percent of each task's images: the picked key's task, or else the answer's latest."""
    percentages = []
    for method in methods:
        confusions = [run.stages[-1].evaluation.task_confusion for run in method.result.runs]
        counts = np.sum(confusions, axis=0)
        percentages.append(100 * counts / counts.sum(axis=1, keepdims=True))
    return task_matrices(_titles(methods), percentages, "picked task", "true task")


def _gates(methods: Sequence[_Series]) -> Figure:
    """A dark cell is a layer that takes the task's prompt. With several seeds, the shade is the share of them."""
    figure, grid = panels(_titles(methods))
    for method, axes in zip(methods, grid, strict=True):
        gates = method.by_seed(lambda stage: stage.facts["gates"])
        heatmap(axes, 100 * gates.mean(axis=0), "layer", "task", first_column=0)
    return figure


def _diversity(methods: Sequence[_Series]) -> Figure:
    """The nuclear norm of the picked task's prompt in the last layer, averaged over test images. A dot is one seed."""
    figure = Figure((10, 2.8))
    over_tasks, against_accuracy, against_forgetting = figure.subplots(1, 3, gridspec_kw={"wspace": 0.35})
    for method in methods:
        runs = method.result.runs
        norms = np.array([_mean_norms(run.stages) for run in runs])
        curve(over_tasks, norms, "nuclear norm", method.pen)
        accuracies = [run.measures.final_accuracy for run in runs]
        forgetting = [run.measures.forgetting for run in runs]
        _against_norm(against_accuracy, norms[:, -1], accuracies, "final accuracy (%)", method.pen)
        _against_norm(against_forgetting, norms[:, -1], forgetting, "forgetting (%)", method.pen)
    names = [method.label for method in methods]
    over_tasks.legend(over_tasks.lines, names, ncols=2, loc="upper left", bbox_to_anchor=(0, -0.22))
    return figure


def _against_norm(
    axes: Any, norms: np.ndarray, values: Sequence[float | None], label: str, look: dict[str, str]
) -> None:
    percent = 100 * np.array(values, dtype=float)
    dots = look | {"linestyle": "none", "markersize": 6}
    axes.plot(norms, percent, **dots)
    axes.set(xlabel="nuclear norm at the end", ylabel=label)
    axes.locator_params(axis="x", nbins=4)


def _classifiers(methods: Sequence[_Series]) -> Figure:
    """The accuracy of each part of a classifier alone, such as ProTPS's vision and text, and of the parts together."""
    figure, grid = panels(_titles(methods), width=4.4)
    for method, axes in zip(methods, grid, strict=True):
        values = method.by_seed(lambda stage: [stage.evaluation.accuracy, *stage.evaluation.per_classifier.values()])
        for index, part in enumerate(np.moveaxis(values, -1, 0)):
            curve(axes, 100 * part, "accuracy (%)", pen(index))
        part_names = list(method.first_stages[0].evaluation.per_classifier)
        axes.legend(axes.lines, ["together", *part_names])
    return figure


def _accuracy_matrix(stages: Sequence[Stage]) -> list[list[float]]:
    """[after task][tested task], with NaN for the tasks that are still to come."""
    rows = []
    for stage in stages:
        learned = stage.evaluation.per_task
        to_come = [math.nan] * (len(stages) - len(learned))
        rows.append(learned + to_come)
    return rows


def _mean_norms(stages: Sequence[Stage]) -> list[float]:
    norms = [stage.facts["diversity"] for stage in stages]
    means = []
    for stage in stages:
        picks = np.sum(stage.evaluation.task_confusion, axis=0)
        means.append(np.average(norms[: len(picks)], weights=picks))
    return means


def _titles(methods: Sequence[_Series]) -> list[tuple[str, str]]:
    return [(method.result.name, method.classifier) for method in methods]
