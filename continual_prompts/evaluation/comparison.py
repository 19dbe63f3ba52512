"""Two models' answers to the same images."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.images.preprocessing import Preprocessing
from ..data.labelled import LabelledImages, file_of
from ..data.loading import heap_for, images_for
from ..data.names import NoLabelsError
from ..data.sources.splits import EVALUATION_SPLITS
from ..state.known_images import scenes_among
from ..utils.metrics import sign_test
from .exam import Exam

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Disagreement:
    """An image to which two models give different answers.

    Attributes:
        position: Its place in the data, from 0.
        file: Its path, or its place if it has none.
        label: Its class by the data, if that has labels.
        answers: The first model's, and the second's.
        scores: Of those answers.

    Example:
        ```python
        for one in compare(model, model, "photos/held-out").disagreements:
            print(one.file, *one.answers)
        ```
    """

    position: int
    file: str
    label: str | None
    answers: tuple[str, str]
    scores: tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` found. A pair holds the first model's figure and the second's. No threshold applies.

    The lists have every image. In the accuracies and the test, copies and frames of one scene count once.

    Attributes:
        images: Those that were compared. Labelled ones of a class that neither model knows are left out.
        disagreements: The images with two different answers. Those of which both models are surest come first.
        fixed: The positions of the images that only the second model gets right.
        broken: Those that only the first gets right.
        p_value: The chance of so uneven a split between those two if the models were equally good, by McNemar's exact
            test. Under 0.05, the difference is beyond chance. It is None without labels.
        accuracy: A pair, or None without labels. A model is wrong about each image of a class that it lacks.
        per_class: A pair of accuracies for each class that has images.
        images_per_class: The scenes behind `per_class`.
        learned_images: The scenes that each model has learned, which flatter it.
        shared: The same comparison over the images of the classes that both know, if those are only a part.
        data: The images, for `write_comparison_page`.

    Example:
        ```python
        comparison = compare(AutoContinualModel.from_pretrained("wildlife"), model, "photos/held-out")
        print(len(comparison.fixed), len(comparison.broken), comparison.p_value, comparison.changes)
        ```
    """

    images: int
    disagreements: list[Disagreement] = field(repr=False)
    fixed: list[int] = field(default_factory=list)
    broken: list[int] = field(default_factory=list)
    p_value: float | None = None
    accuracy: tuple[float, float] | None = None
    per_class: dict[str, tuple[float, float]] = field(default_factory=dict, repr=False)
    images_per_class: dict[str, int] = field(default_factory=dict, repr=False)
    learned_images: tuple[int, int] = (0, 0)
    shared: "Comparison | None" = field(default=None, repr=False)
    data: LabelledImages = field(default=LabelledImages(), repr=False, compare=False)

    @property
    def by_outcome(self) -> dict[str, list[Disagreement]]:
        """The disagreements that are "broken", "fixed" or "both wrong", or without labels "changed", if any."""
        outcomes: dict[str, list[Disagreement]] = {"broken": [], "fixed": [], "both wrong": [], "changed": []}
        for one in self.disagreements:
            by_label = {one.answers[0]: "broken", one.answers[1]: "fixed", None: "changed"}
            outcomes[by_label.get(one.label, "both wrong")].append(one)
        return {outcome: own for outcome, own in outcomes.items() if own}

    @property
    def changes(self) -> dict[str, float]:
        """Of each class, in percentage points, worst first."""
        changes = {name: round(100 * (after - before), 6) for name, (before, after) in self.per_class.items()}
        return dict(sorted(changes.items(), key=lambda change: change[1]))


class _Image(NamedTuple):
    judged: Disagreement  # though the answers may agree
    is_first: bool  # of its scene
    is_learned: tuple[bool, bool]

    def is_right(self, model: int) -> bool:
        return self.judged.answers[model] == self.judged.label


def images_to_compare(preprocessing: Preprocessing, data: Any, class_names: Collection[str]) -> LabelledImages:
    """With their labels, if they have any. Those of a memory card's folders, say, name no class and are dropped."""
    data = list(data) if isinstance(data, Iterator | np.ndarray) else data
    if isinstance(data, list | tuple) and not any(isinstance(item, list | tuple) for item in data):
        return heap_for(preprocessing, data, skip_unreadable=False)
    try:
        images = images_for(preprocessing, data, EVALUATION_SPLITS)
    except NoLabelsError:
        return heap_for(preprocessing, data, skip_unreadable=False)
    if images.labels and not any(name in class_names for name in images.class_names):
        logger.warning("Comparing without labels, since neither model has a class such as %r.", images.labels[0])
        return heap_for(preprocessing, images)
    if left_out := sum(label not in class_names for label in images.labels):
        logger.warning("Leaving out %d image(s) of classes that neither model has learned.", left_out)
    return images


def compared(first: Exam, second: Exam) -> Comparison:
    """Both exams are of the same images."""
    images = first.data.images
    exams = (first, second)
    known = [set(exam.predictor.state.class_names) for exam in exams]
    if not all(known):
        raise ValueError("A model knows no classes yet. Teach it a task first.")
    labels: Sequence[str | None] = images.labels or [None] * len(images)
    rows = [row for row, label in enumerate(labels) if label is None or label in known[0] or label in known[1]]
    verdicts = [exam.verdicts(torch.tensor(rows)) for exam in exams]
    names = (
        [exam.predictor.state.class_names[answer] for answer in own.answers.tolist()]
        for exam, own in zip(exams, verdicts, strict=True)
    )
    answers = zip(*names, strict=True)
    scores = zip(*(own.scores.tolist() for own in verdicts), strict=True)
    judged = [
        Disagreement(images.rows[row], file_of(images, row), labels[row], *own)
        for row, *own in zip(rows, answers, scores, strict=True)
    ]
    if not images.labels:
        return Comparison(images=len(judged), disagreements=_disagreements(judged), data=images)
    (is_first, by_first), (_, by_second) = (scenes_among(exam.data.images, exam.predictor.state) for exam in exams)
    marked = [
        _Image(one, bool(is_first[row]), (bool(by_first[row]), bool(by_second[row])))
        for row, one in zip(rows, judged, strict=True)
    ]
    shared = [one for one in marked if one.judged.label in known[0] and one.judged.label in known[1]]
    return replace(_tallied(marked, images), shared=_tallied(shared, images) if 0 < len(shared) < len(marked) else None)


def _disagreements(judged: Sequence[Disagreement]) -> list[Disagreement]:
    return sorted((one for one in judged if one.answers[0] != one.answers[1]), key=lambda one: -min(one.scores))


def _tallied(images: Sequence[_Image], data: LabelledImages) -> Comparison:
    scenes = [one for one in images if one.is_first]
    counts = Counter(str(one.judged.label) for one in scenes)
    before, after = (Counter(one.judged.label for one in scenes if one.is_right(model)) for model in (0, 1))
    fixed = [one for one in images if one.is_right(1) > one.is_right(0)]
    broken = [one for one in images if one.is_right(1) < one.is_right(0)]
    return Comparison(
        images=len(images),
        disagreements=_disagreements([one.judged for one in images]),
        fixed=[one.judged.position for one in fixed],
        broken=[one.judged.position for one in broken],
        p_value=sign_test(sum(one.is_first for one in fixed), sum(one.is_first for one in broken)),
        accuracy=(before.total() / len(scenes), after.total() / len(scenes)),
        per_class={name: (before[name] / count, after[name] / count) for name, count in counts.items()},
        images_per_class=dict(counts),
        learned_images=(sum(one.is_learned[0] for one in scenes), sum(one.is_learned[1] for one in scenes)),
        data=data,
    )
