"""From pixel values to answers. A call that holds a predictor sees no later change of the model."""

from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..classifiers.gaussian import GaussianClassifier
from ..classifiers.names import Names
from ..classifiers.scaled import ScaledClassifier
from ..methods.base import Method, encode_under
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
    def acceptance(self) -> Acceptance | None:
        """From the last calibration. Its limits outlive any change of the model, though its promise does not."""
        return self.state.acceptance

    @property
    def is_stale(self) -> bool:
        """Whether the model was calibrated, and has changed since."""
        return bool(self.acceptance and not self.acceptance.holds_for(self.method.config.second_pass_threshold))

    def answer(self, pixel_values: Tensor) -> Answers:
        if not self.state.class_names:
            raise ValueError("This model knows no classes yet. Teach it a task first.")
        return self._answer(pixel_values)

    def queries(self, pixel_values: Tensor) -> Tensor:
        """The features by which all classes are compared."""
        return encode_under(self.method, self.classifier.query_task if self.classifier else None, pixel_values)

    def with_cache(self, batch: CachedBatch | None) -> Self:
        """A predictor whose method looks up the features of this one `batch`."""
        cached = shallow_copy(self)
        cached.batch = batch
        if batch:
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
        with torch.autocast(texts.device.type, enabled=False):
            return Names.of(texts, owners[is_kept], self.classifier.main.gaussians)
