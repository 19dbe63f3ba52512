"""From pixel values to logits, in one state of a model."""

import math
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..classifiers.base import Classifier
from ..classifiers.gaussian import GaussianClassifier
from ..classifiers.names import Names
from ..classifiers.ridge import RidgeClassifier, random_signs
from ..classifiers.two_pass import TwoPassClassifier
from ..methods.base import Method
from ..state.acceptance import Acceptance
from ..state.model_state import ModelState
from ..utils.modules import shallow_copy
from ..utils.tensors import Tensors
from .cache import CachedBatch


class Answers(NamedTuple):
    logits: Tensor  # [images, classes]
    distances: Tensor  # [images], from all the classes; 0 where the classifier cannot tell
    partial: Tensors  # the logits of the method's partial classifiers


class Predictor(nn.Module):
    """A method and its classifier on the model's device. A call that holds one sees no later change of the model.

    Where the classifier is unsure of an image, the image is encoded again under the prompt of the likeliest class's
    task, and the method may add an opinion of its own.
    """

    def __init__(self, method: Method[Any]) -> None:
        super().__init__()
        self.method = method
        classifier = method.state.classifier
        self.classifier = classifier and classifier.ready(method.backbone.device, len(method.state.tasks))
        self.names = self._names() if method.state.mixes_names else None

    @property
    def state(self) -> ModelState:
        return self.method.state

    @property
    def acceptance(self) -> Acceptance | None:
        """From the last calibration. Its limits outlive any change of the model, though its promise does not."""
        return self.state.acceptance

    @property
    def is_stale(self) -> bool:
        """Whether the model was calibrated, and has changed since."""
        return bool(self.acceptance and not self.acceptance.holds_for(self.method.config.second_pass_threshold))

    def with_cache(self, batch: CachedBatch | None) -> Self:
        """A predictor that looks up the features of this one `batch`."""
        cached = shallow_copy(self)
        cached.method = shallow_copy(self.method)
        cached.method.cache = batch
        return cached

    def classify(self, pixel_values: Tensor) -> Tensors:
        """The "logits", and those of the method's partial classifiers."""
        return self._classified(pixel_values)[1]

    def answer(self, pixel_values: Tensor) -> Answers:
        queries, partial = self._classified(pixel_values)
        logits = partial.pop("logits")
        return Answers(logits, self.distances(queries, logits), partial)

    def distances(self, queries: Tensor | None, logits: Tensor) -> Tensor:
        """How far each image lies from all the classes. A class that has only a name has no place to be far from."""
        if self.classifier is None or queries is None:
            return logits.new_zeros(logits.shape[0], dtype=torch.float32)
        distances = self.classifier.distances(queries)
        return distances.where(self.names.gaussians.counts[logits.argmax(dim=1)] > 0, 0) if self.names else distances

    def queries(self, pixel_values: Tensor) -> Tensor:
        """The features that the first pass classifies."""
        task = None if self.classifier is None else self.classifier.query_task
        return self.method.features(pixel_values, None if task is None else same_task(pixel_values, task))

    def first_pass(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, and their logits."""
        assert self.classifier is not None
        queries = self.queries(pixel_values)
        return queries, self.classifier.logits(self.classifier.first, queries)

    def is_unsure(self, logits: Tensor) -> Tensor:
        threshold = self.method.config.second_pass_threshold
        return logits.softmax(dim=1).amax(dim=1) < (math.inf if threshold == 1 else threshold)

    def second_pass(self, pixel_values: Tensor, queries: Tensor, logits: Tensor) -> Tensor:
        assert self.classifier is not None
        if self.classifier.second is not None:
            tasks = self.method.latest_tasks()[logits.argmax(dim=1)]
            features = self.method.features(pixel_values, tasks)
            logits = (logits + self.classifier.logits(self.classifier.second, features)) / 2
        if all(task.kind != "examples" for task in self.state.entries):
            return self.method.reconsider(queries, logits)
        is_taught = self.method.latest_entries() >= 0  # the method knows nothing of a class that has only examples
        return self.method.reconsider(queries, logits.where(is_taught, -torch.inf)).where(is_taught, logits)

    def _classified(self, pixel_values: Tensor) -> tuple[Tensor | None, Tensors]:
        """The queries, where one of our classifiers reads them, and what `classify` returns."""
        if not self.state.class_names:
            raise ValueError("This model knows no classes yet. Teach it a task first.")
        if self.classifier is None:
            return None, dict(self.method.classify(pixel_values))
        queries, logits = self.first_pass(pixel_values)
        if self.names:  # in place of a second pass, for which a class without images has no prompt
            with torch.autocast(queries.device.type, enabled=False):
                return queries, {"logits": self.names.logits(queries, logits)}
        unsure = self.is_unsure(logits).nonzero().flatten()
        if len(unsure):
            unsure_pixels = pixel_values[unsure]
            batch = self.method.cache
            predictor = self.with_cache(batch.part(unsure, unsure_pixels)) if batch else self
            logits = logits.index_copy(0, unsure, predictor.second_pass(unsure_pixels, queries[unsure], logits[unsure]))
        return queries, {"logits": logits}

    def _names(self) -> Names:
        method = self.method
        assert self.classifier and isinstance(self.classifier.first, GaussianClassifier)
        owners = method.stacked_class_ids()
        is_kept = owners >= 0  # and not retired
        texts = method.backbone.text.logit_scale * F.normalize(method.stacked("text_features")[is_kept])
        with torch.autocast(texts.device.type, enabled=False):
            return Names.of(texts, owners[is_kept], self.classifier.first.gaussians)


def empty_state(method: Method[Any]) -> ModelState:
    """The state before the first task, with the classifier that the method's config names."""
    config = method.config
    if config.uses_own_classifier:
        return ModelState()
    uniform_priors = config.priors == "uniform"
    classifier: Classifier = GaussianClassifier(uniform_priors)
    if config.classifier == "statistics":
        size = method.backbone.image.feature_size
        if config.projection_size is None:
            config.projection_size = min(8 * size, 4096)
        classifier = RidgeClassifier(random_signs(size, config.projection_size), uniform_priors)
    has_task_prompts = method.prompts_images and not config.adapt_every_task
    return ModelState(classifier=TwoPassClassifier(classifier, classifier if has_task_prompts else None))


def same_task(pixel_values: Tensor, index: int) -> Tensor:
    """The `tasks` that put every image under one task's prompt."""
    return pixel_values.new_full(pixel_values.shape[:1], index, dtype=torch.long)
