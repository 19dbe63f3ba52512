"""The mode in which only the first task adapts the features, and one of our classifiers learns them."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..classifiers.base import TaskFeatures
from ..classifiers.two_pass import TwoPassClassifier
from ..data.passes import TaskImages
from ..methods.base import Method, showing
from ..state.model_state import ModelState
from .active_task import ActiveTask, encoded, full_precision
from .plan import TaskPlan


class FirstTaskAdapts(ActiveTask):
    sees_known_images = False

    def _first_queries(self, method: Method[Any], images: TaskImages) -> tuple[ModelState, Tensor]:
        """With two passes, the second task settles how queries are made."""
        classifier = method.state.classifier
        if not (self.task.index == 1 and isinstance(classifier, TwoPassClassifier) and classifier.query_task is None):
            return super()._first_queries(method, images)
        plain = TaskFeatures(encoded(method, images, None), images.labels, self.task.class_ids)
        prompted = plain._replace(features=encoded(method, images, 0))
        with full_precision(images.device):
            classifier = classifier.with_better_query(plain.where(self.plan.is_new), prompted.where(self.plan.is_new))
        chosen = plain if classifier.query_task is None else prompted
        return replace(method.state, classifier=classifier), chosen.features

    def _finished(self, plan: TaskPlan) -> ModelState:
        state = super()._finished(plan)
        assert state.classifier is not None
        classifier = state.classifier.learn(self._new_features(self.data.queries))
        if isinstance(classifier, TwoPassClassifier):
            prompted = encoded(showing(self.method, state), self.data, self.task.index)
            classifier = classifier.learn_prompted(self._new_features(prompted))
        return replace(state, classifier=classifier)
