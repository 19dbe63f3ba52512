"""A model's classifier, with the scales that make its scores honest."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ..utils.lazy import Lazy
from ..utils.tensors import Tensors, from_group, into_group
from . import scales
from .base import Classifier, ClassifierTensors, TaskFeatures

HELD_OUT_IMAGES = 1000  # of a task, at most, are scored to fit the scales
TRUSTED_FIRST_TASK = 100  # images
LEAST_HELD_OUT_IMAGES = 10  # to choose the queries by
WORTHWHILE_GAIN = 0.07  # in an image's chance of a right answer, for which it gets a second look
USUAL_MENDED = 0.5  # of a glance's errors, until there is evidence for another share
USUAL_ERRORS = 20  # that share counts for as much as so many errors
LEAST_THRESHOLD = 0.6
TRUSTED_GLANCE = 30  # held-out images; fewer would not show that it is blind to what tells the classes apart
BLIND_GLANCE = 0.2  # of the held-out images: a glance that alone gets more wrong is sure only by chance
PASS_NAMES = ("first", "second")  # in the files
GLANCE = "glance"  # likewise


@dataclass(frozen=True)
class ScaledClassifier:
    """Never changes: learning and editing return a new one.

    Attributes:
        passes: The first reads the query: a feature that is made the same way for every image, so that all classes
            compete fairly. Only a `TwoPassClassifier` has another.
        query_task: The task under whose prompt queries are encoded, if any.
        class_scales: Turn an image's scores into logits: that of the class which wins it. Or one for all classes.
        evidence: What the scales are fitted to.
        glance: The same classes in the features of shrunk images, if the model glances.
    """

    passes: tuple[Classifier, ...]
    query_task: int | None = None
    class_scales: Tensor = field(default_factory=lambda: torch.tensor(1.0))
    evidence: Lazy[Tensor] = field(default_factory=lambda: Lazy(scales.no_evidence))
    glance: "ScaledClassifier | None" = None

    @property
    def main(self) -> Classifier:
        return self.passes[0]

    @property
    def by_look(self) -> tuple["ScaledClassifier", ...]:
        return (self, self.glance) if self.glance else (self,)

    @property
    def all_passes(self) -> list[Classifier]:
        """Its own, and then the glance's."""
        return [one for look in self.by_look for one in look.passes]

    @property
    def glance_threshold(self) -> float:
        """The score under which a glance is worth a second look, by the share of its errors that those have mended."""
        images = scales.images_in(self.by_look[-1].evidence.get())
        whole, glance = (scales.errors_in(look.evidence.get()) for look in self.by_look)
        if images < TRUSTED_GLANCE or glance - whole > BLIND_GLANCE * images:
            return 1.0
        mended = (glance - whole + USUAL_MENDED * USUAL_ERRORS) / (glance + USUAL_ERRORS)
        return max(LEAST_THRESHOLD, 1 - WORTHWHILE_GAIN / max(mended, WORTHWHILE_GAIN))

    def judge(self, features: Tensor, by_pass: int = 0) -> tuple[Tensor, Tensor]:
        """The logits, and each image's distance from all classes. They are float32 also under autocast."""
        with torch.autocast(features.device.type, enabled=False):
            scores, distances = self.passes[by_pass].judge(features)
            scale = self.class_scales.expand(scores.shape[1])[scores.argmax(dim=1, keepdim=True)]
            return self.passes[by_pass].logits(scores, scale), distances

    def learn(self, queries: TaskFeatures, glances: TaskFeatures | None = None) -> Self:
        """The classifier whose first pass, and whose glance, also know a task."""
        if self.glance:
            assert glances is not None
            return replace(replace(self, glance=None).learn(queries), glance=self.glance.learn(glances))
        rows = _held_out_rows(self.main, queries)
        main, scores = self.main.learn(queries, rows)
        known = self.main.counts()
        returning = queries.labels[queries.labels < len(known)]
        growth = len(returning) / max(1, float(known[returning.unique()].sum()))
        evidence = scales.evidence_of(main, scores, queries.labels[rows], len(known), growth)
        return self.refitted((main, *self.passes[1:]), torch.cat([self.evidence.get(), evidence]))

    def regrouped(self, destinations: Tensor) -> Self:
        """With class i moved to `destinations[i]`, or retired at -1."""
        return self.with_passes([one.regrouped(destinations) for one in self.all_passes], destinations)

    def with_passes(self, passes: Sequence[Classifier], destinations: Tensor) -> Self:
        """With these in place of `all_passes`. In them, class i has moved to `destinations[i]`, or gone at -1."""
        own = len(self.passes)
        regrouped = self.refitted(tuple(passes[:own]), scales.regrouped(self.evidence.get(), destinations))
        return replace(regrouped, glance=self.glance and self.glance.with_passes(passes[own:], destinations))

    def with_looks(self, looks: Sequence["ScaledClassifier"]) -> "ScaledClassifier":
        """With these in place of `by_look`."""
        return replace(looks[0], glance=looks[1] if self.glance else None)

    def ready(self, device: torch.device) -> Self:
        """A copy that predicts on `device`, and is for nothing else."""
        passes = tuple(one.ready(device) for one in self.passes)
        glance = self.glance and self.glance.ready(device)
        return replace(self, passes=passes, class_scales=self.class_scales.to(device), glance=glance)

    def compacted(self) -> Self:
        """A copy that only predicts, in the least memory."""
        passes = tuple(one.compacted() for one in self.passes)
        return replace(self, passes=passes, glance=self.glance and self.glance.compacted())

    def tensors(self) -> ClassifierTensors:
        parts = [one.tensors(name) for one, name in zip(self.passes, PASS_NAMES, strict=False)]
        if self.glance:
            parts.append(self.glance.tensors().mapped(partial(into_group, GLANCE)))
        # The evidence is small, and changes with every correction, which the large training file must not.
        predicting = {"scale": self.class_scales, "evidence": self.evidence.get()}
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
        """A classifier with these settings and the `saved` state. Storage upgrades an older format's evidence."""
        is_prompted = "query_is_prompted" in saved.predicting
        passes = tuple(one.restored(saved, name, class_ids) for one, name in zip(self.passes, PASS_NAMES, strict=False))
        query_task = int(saved.predicting.get("query_task", 0)) if is_prompted else None
        evidence = Lazy.of(saved.predicting.get("evidence", scales.no_evidence()))
        glance = self.glance and self.glance.restored(saved.mapped(partial(from_group, GLANCE)), class_ids)
        return type(self)(passes, query_task, saved.predicting["scale"], evidence, glance)

    def refitted(self, passes: tuple[Classifier, ...], evidence: Tensor) -> Self:
        fitted = scales.fitted_scales(evidence, passes[0])
        return replace(self, passes=passes, class_scales=fitted, evidence=Lazy.of(evidence))


class TwoPassClassifier(ScaledClassifier):
    """For methods that give each task a prompt. Its second pass knows each class under its own task's."""

    def learn_prompted(self, prompted: TaskFeatures) -> Self:
        """The classifier whose second pass also knows a task."""
        second, _ = self.passes[1].learn(prompted, held_out=torch.empty(0, dtype=torch.long))
        return replace(self, passes=(self.main, second))

    def with_prompted_query(self) -> Self:
        """After one task, the second pass knows all classes under the first prompt, and so can serve as the first."""
        return replace(self, passes=(self.passes[1], self.passes[1]), query_task=0)

    def with_better_query(self, plain: TaskFeatures, prompted: TaskFeatures) -> Self:
        """Decide for good, on the second task's features, whether the first task's prompt makes the queries.

        That prompt has seen none of the new images, so they show whether it helps beyond its own task.
        """
        first, second = self.passes
        counts = first.counts()
        is_trusted = bool(counts.sum() >= TRUSTED_FIRST_TASK) and len(counts) > 1
        if (plain.labels.bincount()[plain.labels] > 1).sum() < LEAST_HELD_OUT_IMAGES:  # too few to tell
            keeps_prompt = is_trusted or second.trusts_first_prompt  # a correction must not change the features
            return self.with_prompted_query() if keeps_prompt else self
        rows = _held_out_rows(first, plain)
        _, plain_scores = first.learn(plain, rows)
        _, prompted_scores = second.learn(prompted, rows)
        if not first.prefers_prompt(plain_scores, prompted_scores, plain.labels[rows], is_trusted=is_trusted):
            return self
        evidence = scales.discounted(self.evidence.get())  # it is of the plain features
        return replace(self.with_prompted_query(), evidence=Lazy.of(evidence))


def _held_out_rows(classifier: Classifier, task: TaskFeatures) -> Tensor:
    """Evenly spread images whose class would still exist without them."""
    known = classifier.counts()
    counts = task.labels.bincount(minlength=len(known))
    counts[: len(known)] += known.long()
    rows = (counts[task.labels] > 1).nonzero().flatten()
    return rows[:: 1 + max(0, len(rows) - 1) // HELD_OUT_IMAGES]


def _joined(parts: Sequence[Lazy[Tensors]]) -> Lazy[Tensors]:
    return Lazy(lambda: {name: tensor for part in parts for name, tensor in part.get().items()})
