"""A model's classifier: one opinion on every image, a second on the unsure ones, and the scale of their scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from ..utils.lazy import Lazy
from ..utils.tensors import Tensors
from . import calibration
from .base import Classifier, ClassifierTensors, TaskFeatures

TRUSTED_FIRST_TASK = 100  # images
LEAST_HELD_OUT_IMAGES = 10
HELD_OUT_IMAGES = 1000  # of a task, at most, are scored to calibrate and to choose the query


@dataclass(frozen=True)
class TwoPassClassifier:
    """Never changes: learning and editing return a new one.

    Attributes:
        first: Reads the query: a feature that is made the same way for every image, so that all classes compete fairly.
        second: Knows each class under its own task's prompt. None where tasks have no image prompts of their own.
        query_task: The task under which queries are encoded: the first, or the last that adapted the features.
            None for no task's prompt.
        scales: Turn an image's scores into logits: that of the class which wins it. Before format 3, one serves all.
        evidence: What the scales are fitted to.
    """

    first: Classifier
    second: Classifier | None
    query_task: int | None = None
    scales: Tensor = field(default_factory=lambda: torch.tensor(1.0))
    evidence: Lazy[Tensor] = field(default_factory=lambda: Lazy(calibration.no_evidence))

    @property
    def passes(self) -> list[Classifier]:
        return [self.first, self.second] if self.second else [self.first]

    def distances(self, queries: Tensor) -> Tensor:
        with torch.autocast(queries.device.type, enabled=False):
            return self.first.distances(queries)

    def logits(self, classifier: Classifier, features: Tensor) -> Tensor:
        """Of `first` or `second`, in float32 also under autocast."""
        with torch.autocast(features.device.type, enabled=False):
            scores = classifier.scores(features)
            return classifier.logits(scores, self.scales.expand(scores.shape[1])[scores.argmax(dim=1, keepdim=True)])

    def with_better_query(self, plain: TaskFeatures, prompted: TaskFeatures) -> Self:
        """Decide for good, on the second task's features, whether the first task's prompt makes the queries.

        So far `first` knows unprompted features, and `second` those under the first prompt. That prompt has seen none
        of the new images, so they show whether it helps beyond its own task.
        """
        assert self.second is not None
        counts = self.first.counts()
        is_trusted = bool(counts.sum() >= TRUSTED_FIRST_TASK) and len(counts) > 1
        if (plain.labels.bincount()[plain.labels] > 1).sum() < LEAST_HELD_OUT_IMAGES:  # too few to tell
            keeps_prompt = is_trusted or self.second.trusts_first_prompt  # a correction must not change the features
            return replace(self, first=self.second, query_task=0) if keeps_prompt else self
        rows = _held_out_rows(self.first, plain)
        _, plain_scores = self.first.learn(plain, rows)
        _, prompted_scores = self.second.learn(prompted, rows)
        if not self.first.prefers_prompt(plain_scores, prompted_scores, plain.labels[rows], is_trusted=is_trusted):
            return self
        evidence = calibration.discounted(self._evidence())  # it is of the plain features
        return replace(self, first=self.second, query_task=0, evidence=Lazy.of(evidence))

    def learn(self, queries: TaskFeatures, prompted: TaskFeatures | None) -> Self:
        """The classifier that also knows a task, from its queries and from its features under its own prompt."""
        rows = _held_out_rows(self.first, queries)
        first, scores = self.first.learn(queries, rows)
        known = self.first.counts()
        returning = queries.labels[queries.labels < len(known)]
        growth = len(returning) / max(1, float(known[returning.unique()].sum()))
        evidence = calibration.evidence_of(first, scores, queries.labels[rows], len(known), growth)
        second = self.second
        if second is not None and prompted is not None:
            second, _ = second.learn(prompted, held_out=rows[:0])
        return self._calibrated(first, second, torch.cat([self._evidence(), evidence]))

    def regrouped(self, destinations: Tensor) -> Self:
        """With class i moved to `destinations[i]`, or retired at -1."""
        return self.with_passes([one.regrouped(destinations) for one in self.passes], destinations)

    def with_passes(self, passes: Sequence[Classifier], destinations: Tensor) -> Self:
        """With these in place of its `passes`. In them, class i has moved to `destinations[i]`, or gone at -1."""
        first = passes[0]
        second = passes[1] if self.second else None
        return self._calibrated(first, second, calibration.regrouped(self._evidence(), destinations))

    def ready(self, device: torch.device, tasks: int) -> Self:
        """A copy that predicts on `device`, and is for nothing else. It has learned so many `tasks`."""
        moved = replace(self, scales=self.scales.to(device))
        if tasks == 1 and self.second and self.second.trusts_first_prompt:
            return replace(moved, first=self.second.ready(device), second=None, query_task=0)
        return replace(moved, first=self.first.ready(device), second=self.second and self.second.ready(device))

    def tensors(self) -> ClassifierTensors:
        parts = [one.tensors(name) for one, name in zip(self.passes, ("first", "second"), strict=False)]
        # The evidence is small, and changes with every correction, which the large training file must not.
        predicting = {"scale": self.scales, "evidence": self.evidence.get()}
        if self.query_task is not None:
            predicting["query_is_prompted"] = torch.tensor(True)
        if self.query_task:
            predicting["query_task"] = torch.tensor(self.query_task)
        for part in parts:
            predicting |= part.predicting
        learning = _joined([part.learning for part in parts])
        by_task = [_joined(tensors) for tensors in zip(*(part.by_task for part in parts), strict=True)]
        return ClassifierTensors(predicting, learning, by_task)

    def restored(self, saved: ClassifierTensors, class_ids: Sequence[Tensor]) -> Self:
        """A classifier with these settings and the `saved` state. `class_ids` has each task's classes."""
        first = self.first.restored(saved, "first", class_ids)
        is_prompted = "query_is_prompted" in saved.predicting
        holds_evidence = Lazy.of(saved.predicting) if "evidence" in saved.predicting else saved.learning  # format 1
        return type(self)(
            first=first,
            second=self.second and self.second.restored(saved, "second", class_ids),
            query_task=int(saved.predicting.get("query_task", 0)) if is_prompted else None,
            scales=saved.predicting["scale"],
            evidence=holds_evidence.map(lambda tensors: tensors.get("evidence", calibration.no_evidence())),
        )

    def _evidence(self) -> Tensor:
        return calibration.upgraded(self.evidence.get(), self.first)

    def _calibrated(self, first: Classifier, second: Classifier | None, evidence: Tensor) -> Self:
        scales = calibration.fitted_scales(evidence, first)
        return replace(self, first=first, second=second, scales=scales, evidence=Lazy.of(evidence))


def _joined(parts: Sequence[Lazy[Tensors]]) -> Lazy[Tensors]:
    return Lazy(lambda: {name: tensor for part in parts for name, tensor in part.get().items()})


def _held_out_rows(classifier: Classifier, task: TaskFeatures) -> Tensor:
    """Evenly spread images whose class would still exist without them."""
    known = classifier.counts()
    counts = task.labels.bincount(minlength=len(known))
    counts[: len(known)] += known.long()
    rows = (counts[task.labels] > 1).nonzero().flatten()
    return rows[:: 1 + max(0, len(rows) - 1) // HELD_OUT_IMAGES]
