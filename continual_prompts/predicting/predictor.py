"""From pixel values to answers. A call that holds a predictor sees no later change of the model."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..classifiers.gaussian import GaussianClassifier
from ..classifiers.names import Names
from ..classifiers.scaled import ScaledClassifier, TwoPassClassifier
from ..methods.abilities import Reconsiders
from ..methods.base import Method, encode_under
from ..methods.config import SECOND_PASS_THRESHOLD
from ..state.model_state import ModelState
from ..utils.devices import full_precision
from ..utils.modules import shallow_copy
from ..utils.tensors import Tensors
from .cache import CachedBatch


class Answers(NamedTuple):
    logits: Tensor  # [images, classes]
    distances: Tensor  # [images], from all the classes; 0 where the classifier cannot tell
    partial: Tensors  # the logits of the method's partial classifiers


class Pass(NamedTuple):
    """What a classifier makes of one encoding of some images."""

    queries: Tensor
    logits: Tensor
    distances: Tensor


class Predictor(nn.Module):
    """A method in one state, on the model's device. This one answers by the method's own classifier."""

    classifier: ScaledClassifier | None = None
    batch: CachedBatch | None = None

    def __init__(self, method: Method[Any]) -> None:
        super().__init__()
        self.method = method

    @property
    def state(self) -> ModelState:
        return self.method.state

    @property
    def is_stale(self) -> bool:
        """Whether the model was calibrated, and has changed since."""
        acceptance = self.state.acceptance
        return bool(acceptance and not acceptance.holds_for(self.method.config.second_pass_threshold))

    def answer(self, pixel_values: Tensor) -> Answers:
        if not self.state.class_names:
            raise ValueError("This model knows no classes yet. Teach it a task first.")
        return self._answer(pixel_values)

    def queries(self, pixel_values: Tensor) -> Tensor:
        """The features by which all classes are compared."""
        return encode_under(self.method, self.classifier.query_task if self.classifier else None, pixel_values)

    def without_glance(self) -> "Predictor":
        return self

    def with_cache(self, batch: CachedBatch | None) -> Self:
        """A predictor whose method looks up the features of this one `batch`."""
        if batch is None or not (self.classifier or self.method.has_fixed_features):
            return self
        cached = shallow_copy(self)
        cached.batch = batch
        cached.method = shallow_copy(self.method)
        vars(cached.method)["encode"] = partial(batch.fetch, self.method.encode)
        return cached

    def _answer(self, pixel_values: Tensor) -> Answers:
        parts = dict(self.method.classify(pixel_values))
        logits = parts.pop("logits")
        return Answers(logits, logits.new_zeros(logits.shape[0], dtype=torch.float32), parts)


class OnePassPredictor(Predictor):
    """Answers by one of our classifiers, from each image's query."""

    classifier: ScaledClassifier

    def __init__(self, method: Method[Any]) -> None:
        super().__init__(method)
        assert method.state.classifier is not None
        self.classifier = method.state.classifier.ready(method.backbone.device)
        self.names = self._names() if method.state.mixes_names else None

    def _answer(self, pixel_values: Tensor) -> Answers:
        queries = self.queries(pixel_values)
        logits, distances = self.classifier.judge(queries)
        if self.names:
            with torch.autocast(queries.device.type, enabled=False):
                logits = self.names.logits(queries, logits)
            has_images = self.names.gaussians.counts[logits.argmax(dim=1)] > 0  # a name has no place to be far from
            distances = distances.where(has_images, 0)
        return Answers(logits, distances, {})

    def _names(self) -> Names:
        method = self.method
        assert isinstance(self.classifier.main, GaussianClassifier)
        owners = method.index.class_ids()
        is_kept = owners >= 0  # and not retired
        texts = method.backbone.text.logit_scale * F.normalize(method.stacked("text_features")[is_kept])
        with full_precision(texts.device):
            return Names.of(texts, owners[is_kept], self.classifier.main.gaussians)


class SecondPassPredictor(OnePassPredictor):
    """Encodes an unsure image again under the prompt of the likeliest class's task. The method may add an opinion."""

    _usual_threshold = SECOND_PASS_THRESHOLD

    def __init__(self, method: Method[Any]) -> None:
        super().__init__(method)
        classifier = self.classifier
        if isinstance(classifier, TwoPassClassifier) and len(method.tasks) == 1 and classifier.main.trusts_first_prompt:
            self.classifier = replace(classifier, passes=classifier.passes[1:], query_task=0)

    @property
    def threshold(self) -> float:
        """An image whose top score is lower gets a second pass."""
        given = self.method.config.second_pass_threshold
        return self._usual_threshold if given is None else given

    @property
    def has_two_passes(self) -> bool:
        """Whether it ever encodes an image twice."""
        return len(self.classifier.all_passes) == 2 and self.threshold > 0

    def first_pass(self, pixel_values: Tensor) -> Pass:
        queries = self.queries(pixel_values)
        return Pass(queries, *self.classifier.judge(queries))

    def is_unsure(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1).amax(dim=1) < (math.inf if self.threshold == 1 else self.threshold)

    def revised(self, first: Pass, rows: Tensor, pixel_values: Tensor) -> Answers:
        """With the `rows` as a second pass over their `pixel_values` leaves them."""
        second = self._second_pass(pixel_values, Pass(*(part[rows] for part in first)))
        logits = first.logits.index_copy(0, rows, second.logits)
        return Answers(logits, first.distances.index_copy(0, rows, second.distances), {})

    def _second_pass(self, pixel_values: Tensor, first: Pass) -> Pass:
        method = self.method
        logits = first.logits
        if len(self.classifier.passes) == 2:
            features = method.encode(pixel_values, method.index.latest_tasks()[logits.argmax(dim=1)])
            logits = (logits + self.classifier.judge(features, by_pass=1)[0]) / 2
        if isinstance(method, Reconsiders):
            is_taught = method.index.latest_rows() >= 0  # the method knows nothing of a class that has only examples
            logits = method.reconsider(first.queries, logits.where(is_taught, -torch.inf)).where(is_taught, logits)
        return first._replace(logits=logits)

    def _answer(self, pixel_values: Tensor) -> Answers:
        if self.names:  # in place of a second pass, for which a class without images has no prompt
            return super()._answer(pixel_values)
        first = self.first_pass(pixel_values)
        unsure = self.is_unsure(first.logits).nonzero().flatten()
        if not len(unsure):
            return Answers(first.logits, first.distances, {})
        pixels = pixel_values[unsure]
        return self.with_cache(self.batch and self.batch.part(unsure, pixels)).revised(first, unsure, pixels)


class GlancingPredictor(SecondPassPredictor):
    """Its first pass is a glance at the shrunk images. Only the unsure ones are encoded whole."""

    def __init__(self, method: Method[Any]) -> None:
        super().__init__(method)
        self._usual_threshold = self.classifier.glance_threshold

    def first_pass(self, pixel_values: Tensor) -> Pass:
        assert self.classifier.glance is not None
        shrunk = self.method.backbone.image.shrunk(pixel_values)
        queries = self.with_cache(self.batch and self.batch._replace(pixel_values=shrunk)).queries(shrunk)
        return Pass(queries, *self.classifier.glance.judge(queries))

    def without_glance(self) -> Predictor:
        return OnePassPredictor(self.method)

    def _answer(self, pixel_values: Tensor) -> Answers:
        if self.threshold == 1:  # no glance would count
            return OnePassPredictor._answer(self, pixel_values)
        return super()._answer(pixel_values)

    def _second_pass(self, pixel_values: Tensor, first: Pass) -> Pass:
        return super().first_pass(pixel_values)  # the whole images. Averaging in the glance was no more accurate.
