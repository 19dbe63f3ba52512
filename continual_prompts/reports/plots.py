"""The benchmark report's pictures. A caption describes only what its picture holds."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .drawing import as_svg, curve, heatmap, legend_beside, panels, pen, styled, task_matrices
from .labels import base_label, by_base, has_several_seeds
from .results import MethodResult, Stage

_BANDS = "A band is one standard deviation over seeds."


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


class _Drawing(NamedTuple):
    figure: Figure
    caption: str


def pictures(results: Sequence[MethodResult]) -> Iterator[Picture]:
    """Each picture that applies to some of the methods."""
    methods = [_Series(result, pen(index)) for index, result in enumerate(results)]
    sequential = [method for method in methods if len(method.first_stages) > 1]
    with_gates = [method for method in sequential if method.first_stages[0].facts.get("gates")]
    with_diversity = [method for method in sequential if method.first_stages[0].facts.get("diversity")]
    with_parts = [method for method in sequential if method.first_stages[0].evaluation.per_classifier]
    kinds: list[tuple[str, str, Callable[[Sequence[_Series]], _Drawing], Sequence[_Series]]] = [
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
                figure, caption = draw(shown)
                svg = as_svg(figure)
            yield Picture(name, title, caption, svg)


def _accuracy(methods: Sequence[_Series]) -> _Drawing:
    task_count = max(len(method.first_stages) for method in methods)
    groups = by_base([method.result for method in methods])
    heights = [max(3.8, 0.36 * len(group)) for group in groups.values()]
    figure = Figure((7, sum(heights)))
    grid = figure.subplots(len(groups), squeeze=False, height_ratios=heights, gridspec_kw={"hspace": 0.3})
    for base, (axes,) in zip(groups, grid, strict=True):
        axes.set_title(base, loc="left")
        on_base = [method for method in methods if base_label(method.result) == base]
        _accuracy_curves(axes, on_base, task_count)
    caption = "On the test images of all classes taught so far." + _if_several_seeds(methods, _BANDS)
    if any(method.result.joint for method in methods):
        caption += " A dotted line is a method that learned all tasks at once."
    return _Drawing(figure, caption)


def _accuracy_curves(axes: Axes, methods: Sequence[_Series], task_count: int) -> None:
    methods = sorted(methods, key=lambda method: method.final_percent, reverse=True)  # as the curves end
    for method in methods:
        values = 100 * method.accuracies()
        look = method.pen
        if method.result.joint:
            values = values.repeat(task_count, axis=1)
            look = look | {"linestyle": ":", "marker": ""}
        curve(axes, values, "accuracy (%)", look)
    names = [f"{method.final_percent:.1f}% {method.label}" for method in methods]
    legend_beside(axes, names, "After the last task")


def _matrices(methods: Sequence[_Series]) -> _Drawing:
    means = []
    for method in methods:
        matrices = [_accuracy_matrix(run.stages) for run in method.result.runs]
        means.append(100 * np.mean(matrices, axis=0))
    figure = task_matrices(_titles(methods), means, "tested task", "after task")
    caption = "Each task's accuracy in percent, among all classes taught so far."
    return _Drawing(figure, caption + _if_several_seeds(methods, "A cell is the mean over seeds."))


def _confusions(methods: Sequence[_Series]) -> _Drawing:
    percentages = []
    for method in methods:
        confusions = [run.stages[-1].evaluation.task_confusion for run in method.result.runs]
        counts = np.sum(confusions, axis=0)
        percentages.append(100 * counts / counts.sum(axis=1, keepdims=True))
    figure = task_matrices(_titles(methods), percentages, "picked task", "true task")
    caption = (
        "Where each task's test images went after the last task, in percent. The picked task is the one whose prompt "
        "the method selected. If it selects none, it is the last task that taught the answer."
    )
    return _Drawing(figure, caption)


def _gates(methods: Sequence[_Series]) -> _Drawing:
    figure, grid = panels(_titles(methods))
    for method, axes in zip(methods, grid, strict=True):
        gates = method.by_seed(lambda stage: stage.facts["gates"])
        heatmap(axes, 100 * gates.mean(axis=0), "layer", "task", first_column=0)
    caption = "A dark cell is a layer that takes the task's prompt."
    return _Drawing(figure, caption + _if_several_seeds(methods, "The shade is the share of seeds in which it does."))


def _diversity(methods: Sequence[_Series]) -> _Drawing:
    caption = (
        "The nuclear norm (the sum of singular values) of the picked task's prompt in the last layer, "
        "averaged over test images." + _if_several_seeds(methods, _BANDS)
    )
    compares_runs = sum(len(method.result.runs) for method in methods) > 1  # one run would be a lone dot
    columns = 3 if compares_runs else 1
    figure = Figure((10 if compares_runs else 4.4, 2.8))
    over_tasks, *against = figure.subplots(1, columns, squeeze=False, gridspec_kw={"wspace": 0.35})[0]
    for method in methods:
        runs = method.result.runs
        norms = np.array([_mean_norms(run.stages) for run in runs])
        curve(over_tasks, norms, "nuclear norm", method.pen)
        if compares_runs:
            accuracies = [run.measures.final_accuracy for run in runs]
            forgetting = [run.measures.forgetting for run in runs]
            _against_norm(against[0], norms[:, -1], accuracies, "final accuracy (%)", method.pen)
            _against_norm(against[1], norms[:, -1], forgetting, "forgetting (%)", method.pen)
    names = [method.label for method in methods]
    over_tasks.legend(over_tasks.lines, names, ncols=2, loc="upper left", bbox_to_anchor=(0, -0.22))
    if compares_runs:
        caption += " In the other two plots, a dot is one run."
    return _Drawing(figure, caption)


def _against_norm(
    axes: Any, norms: np.ndarray, values: Sequence[float | None], label: str, look: dict[str, str]
) -> None:
    percent = 100 * np.array(values, dtype=float)
    dots = look | {"linestyle": "none", "markersize": 6}
    axes.plot(norms, percent, **dots)
    axes.set(xlabel="nuclear norm at the end", ylabel=label)
    axes.locator_params(axis="x", nbins=4)


def _classifiers(methods: Sequence[_Series]) -> _Drawing:
    figure, grid = panels(_titles(methods), width=4.4)
    for method, axes in zip(methods, grid, strict=True):
        values = method.by_seed(lambda stage: [stage.evaluation.accuracy, *stage.evaluation.per_classifier.values()])
        for index, part in enumerate(np.moveaxis(values, -1, 0)):
            curve(axes, 100 * part, "accuracy (%)", pen(index))
        part_names = list(method.first_stages[0].evaluation.per_classifier)
        axes.legend(axes.lines, ["together", *part_names])
    caption = "The accuracy of each part of a classifier alone, and of the parts together."
    return _Drawing(figure, caption + _if_several_seeds(methods, _BANDS))


def _if_several_seeds(methods: Sequence[_Series], sentence: str) -> str:
    return f" {sentence}" if has_several_seeds(method.result for method in methods) else ""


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
