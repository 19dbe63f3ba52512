"""A second look at the images of which the classifier is unsure."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..classifiers.two_pass import TwoPassClassifier
from ..methods.abilities import Reconsiders
from ..methods.base import Method
from .predictor import Answers, OnePassPredictor


class SecondPassPredictor(OnePassPredictor):
    """Encodes an unsure image again under the prompt of the likeliest class's task. The method may add an opinion."""

    def __init__(self, method: Method[Any]) -> None:
        super().__init__(method)
        classifier = self.classifier
        if isinstance(classifier, TwoPassClassifier) and len(method.tasks) == 1 and classifier.main.trusts_first_prompt:
            self.classifier = replace(classifier, passes=classifier.passes[1:], query_task=0)

    def is_unsure(self, logits: Tensor) -> Tensor:
        threshold = self.method.config.second_pass_threshold
        return logits.softmax(dim=1).amax(dim=1) < (math.inf if threshold == 1 else threshold)

    def second_pass(self, pixel_values: Tensor, queries: Tensor, logits: Tensor) -> Tensor:
        method = self.method
        if len(self.classifier.passes) == 2:
            features = method.encode(pixel_values, method.index.latest_tasks()[logits.argmax(dim=1)])
            logits = (logits + self.classifier.judge(features, by_pass=1)[0]) / 2
        if not isinstance(method, Reconsiders):
            return logits
        is_taught = method.index.latest_rows() >= 0  # the method knows nothing of a class that has only examples
        return method.reconsider(queries, logits.where(is_taught, -torch.inf)).where(is_taught, logits)

    def _answer(self, pixel_values: Tensor) -> Answers:
        if self.names:  # in place of a second pass, for which a class without images has no prompt
            return super()._answer(pixel_values)
        queries = self.queries(pixel_values)
        logits, distances = self.classifier.judge(queries)
        unsure = self.is_unsure(logits).nonzero().flatten()
        if len(unsure):
            pixels = pixel_values[unsure]
            predictor = self.with_cache(self.batch and self.batch.part(unsure, pixels))
            logits = logits.index_copy(0, unsure, predictor.second_pass(pixels, queries[unsure], logits[unsure]))
        return Answers(logits, distances, {})
