"""For methods that give each task a prompt of its own, and look twice at an image of which they are unsure."""

from dataclasses import replace
from typing import Self

import torch

from ..utils.lazy import Lazy
from . import scales
from .base import TaskFeatures
from .scaled import ScaledClassifier, held_out_rows

TRUSTED_FIRST_TASK = 100  # images
LEAST_HELD_OUT_IMAGES = 10


class TwoPassClassifier(ScaledClassifier):
    """Its second pass knows each class under its own task's prompt."""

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
        rows = held_out_rows(first, plain)
        _, plain_scores = first.learn(plain, rows)
        _, prompted_scores = second.learn(prompted, rows)
        if not first.prefers_prompt(plain_scores, prompted_scores, plain.labels[rows], is_trusted=is_trusted):
            return self
        evidence = scales.discounted(self._evidence())  # it is of the plain features
        return replace(self.with_prompted_query(), evidence=Lazy.of(evidence))
