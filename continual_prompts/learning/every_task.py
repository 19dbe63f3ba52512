"""The default mode: every task adapts the features that all classes share, and the earlier classes follow them."""

import copy
import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.lora import UPPER_HALF, Placement, scaled_lora
from ..classifiers.base import TaskFeatures
from ..classifiers.gaussian import GaussianClassifier, Gaussians
from ..classifiers.moments import Drift, Moments
from ..data.passes import TaskData
from ..methods.base import Batch, Method, encode_under, showing, written_state
from ..state.model_state import ADAPTED, ModelState
from ..utils.devices import full_precision
from ..utils.tensors import Tensors
from .active_task import ActiveTask, HeldOutAccuracy, Outcome, encoded
from .plan import TaskPlan

logger = logging.getLogger(__name__)

EXPLANATIONS: dict[Outcome, str] = {
    "adapted": "It adapted the features.",
    "too small": "It is too small to adapt the features safely, so they stay as they were.",
    "no gain": "Adapting the features did not help on its held-out images, so they stay as they were.",
}

DISTILLATION = 2.0  # the most weight of the loss that keeps each image's feature near to what it was
BROAD_TASK = 8  # classes; left to itself, a narrower task flattens all that does not tell its own classes apart
BLURRED = 0.5  # the sharpness of photographs is about 1.5, and of those that were enlarged three times 0.2
SHARPNESS_SAMPLE = 64


class _Encoder(NamedTuple):
    method: Method[Any]
    query_task: int | None


class EveryTaskAdapts(ActiveTask):
    """A task that is large enough holds some images out. Its change is kept, in part, if it helps on those."""

    sees_known_images = False

    def __init__(self, method: Method[Any], *arguments: Any) -> None:
        super().__init__(method, *arguments)
        assert method.state.classifier is not None
        self._before = _Encoder(method, method.state.classifier.query_task)
        self._untrained = copy.deepcopy(self.learner.state_dict()) if self.trains else {}
        earlier_images = sum(task.images for task in self.plan.before.tasks)
        # The part of the change that is kept falls as the model learns, since the features serve all tasks.
        self.kept = min(
            self.task.images / max(1, self.task.images + earlier_images), len(self.task.class_names) / BROAD_TASK
        )

    @classmethod
    def images_to_train_on(cls, method: Method[Any], plan: TaskPlan) -> int:
        return int((~plan.is_held_out).sum()) if plan.is_held_out.any() else 0

    @property
    def is_worth_training(self) -> bool:
        """An image prompt goes unused if its task is too small to adapt to."""
        return super().is_worth_training and (self._changes_features() or not self.method.prompts_images)

    def forward(self, batch: Batch, earlier_features: Tensor) -> tuple[Tensor, Tensors]:
        if self.kept == 1 or not self._changes_features():
            return super().forward(batch, earlier_features)
        with self.method.backbone.recording_features() as passes:
            logits, losses = super().forward(batch, earlier_features)
        change = (1 - F.cosine_similarity(passes[0], earlier_features[:, : passes[0].shape[1]])).mean()
        return logits, losses | {"distillation": DISTILLATION * (1 - self.kept) * change}

    def own_loop_step(self, pixel_values: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensors]:
        """A user's loop also passes the held-out images. They get logits and a loss, but no gradient.

        An image is taken for the one whose query is nearest to its own, so it may have been augmented.
        """
        if not self._changes_features():
            return super().own_loop_step(pixel_values, labels)
        with torch.no_grad(), full_precision(pixel_values.device):
            earlier = encode_under(*self._before, pixel_values)
            nearest = (earlier.cpu() @ F.normalize(self.data.queries).T).argmax(dim=1)
        is_held_out = self.plan.is_held_out[nearest].to(pixel_values.device)
        logits = earlier.new_zeros(len(earlier), len(self.task.class_names))
        losses: Tensors = {}
        for rows, gradient in [(~is_held_out, 1), (is_held_out, 0)]:
            if rows.any():
                batch = Batch(pixel_values[rows], None if labels is None else labels[rows])
                own_logits, own_losses = self(batch, earlier[rows])
                logits = logits.index_put((rows,), own_logits.detach().lerp(own_logits, gradient).float())
                for name, loss in own_losses.items():
                    losses[name] = losses.get(name, 0) + rows.float().mean() * loss.detach().lerp(loss, gradient)
        return logits, losses

    def _lora_placement(self) -> Placement:
        """The lower layers suit sharp pictures as they are. They must relearn for blurred or much enlarged ones."""
        rows = range(0, len(self.data), 1 + len(self.data) // SHARPNESS_SAMPLE)
        return Placement() if self.data.encode(sharpness, rows).median() < BLURRED else UPPER_HALF

    def _training_data(self) -> TaskData:
        return self.data.where(~self.plan.is_held_out)

    def _changes_features(self) -> bool:
        return len(self.training_data) < len(self.data)

    def _finished(self, plan: TaskPlan) -> ModelState:
        self.method.backbone = self._before.method.backbone
        has_trained = self.trains and self._changes_features()
        self._take_final_data(plan, is_stale=False)
        state = None
        self.outcome = "too small"
        if has_trained and plan.is_held_out.any():
            before = self._accuracy_of(plan.is_held_out, self.data.queries)
            self.held_out = HeldOutAccuracy(before, before, int(plan.is_held_out.sum()))
            state = self._with_change(plan.is_held_out)
            self.outcome = "adapted" if state else "no gain"
        logger.info("Learned %s. %s", self.task.name, EXPLANATIONS[self.outcome])
        return state or self._without_change()

    def _with_change(self, is_held_out: Tensor) -> ModelState | None:
        """The state with the kept part of what was trained, or None if that does not help."""
        trial = showing(self.method, written_state(self.method), self.task)  # which `end_task` may write to
        tensors = trial.damped(self._kept_tensors(trial), self.kept)
        tensors |= scaled_lora(self._trained_lora(), self.kept) | {ADAPTED: torch.tensor(True)}
        state = self._with_task(trial, tensors)
        after = _Encoder(showing(trial, state), self.task.index)
        moved = encoded(after.method, self.data, after.query_task)
        size = trial.backbone.image.feature_size
        if not helps(self.data.queries[:, :size], moved[:, :size], self.data.labels, is_held_out):
            return None
        assert state.classifier is not None and self.held_out is not None
        drift = Drift.fit(self.data.queries, moved, trial.feature_parts) if self.plan.before.tasks else None
        self.held_out = replace(self.held_out, accuracy=self._accuracy_of(is_held_out, moved, drift))
        classifier = replace(state.classifier, query_task=self.task.index)
        return replace(state, classifier=classifier.learn(self._new_features(moved, drift), self._glances(after)))

    def _glances(self, encoder: _Encoder) -> TaskFeatures | None:
        """What the glance's classifier learns, if there is one."""
        if not self.method.config.glance_size:
            return None
        glances = encoded(encoder.method, self.data, encoder.query_task, "glance")
        if encoder is self._before or not self.plan.before.tasks:
            return self._new_features(glances)
        earlier = encoded(self._before.method, self.data, self._before.query_task, "glance")
        return self._new_features(glances, Drift.fit(earlier, glances, self.method.parts_of("glance")))

    def _accuracy_of(self, is_held_out: Tensor, features: Tensor, drift: Drift | None = None) -> float:
        """Among all classes, by a classifier that has learned only the task's other images."""
        classifier = self.plan.before.classifier
        assert classifier is not None and isinstance(classifier.main, GaussianClassifier)
        others = self._new_features(features, drift).where(~is_held_out[self.data.is_new])
        scores = classifier.main.trial(others, features[is_held_out])
        return float((scores.argmax(dim=1) == self.data.labels[is_held_out]).double().mean())

    def _without_change(self) -> ModelState:
        """The state with the task's classes, in the features as they were."""
        if self.trains and self.method.prompts_images:  # or later tasks would start from the prompt that was dropped
            self.learner.load_state_dict(self._untrained)
        state = self._with_task(self.method, self._kept_tensors(self.method))
        assert state.classifier is not None
        classifier = state.classifier.learn(self._new_features(self.data.queries), self._glances(self._before))
        return replace(state, classifier=classifier)


def sharpness(pixel_values: Tensor) -> Tensor:
    """Of each image or clip: its second differences between pixels against its first, whatever its contrast."""
    first, second = (
        sum(pixel_values.mean(dim=-3).diff(n=order, dim=axis).flatten(1).square().sum(dim=1) for axis in (-1, -2))
        for order in (1, 2)
    )
    return torch.as_tensor(second / (first + 1e-9))


def helps(before: Tensor, after: Tensor, labels: Tensor, held_out: Tensor) -> bool:
    """Whether the features `after` tell a task's `held_out` images apart better than those `before`."""
    _, own_labels = labels.unique(return_inverse=True)
    gains = _margins(after, own_labels, held_out) - _margins(before, own_labels, held_out)
    return bool(gains.sum() > 0)


def _margins(features: Tensor, labels: Tensor, held_out: Tensor) -> Tensor:
    """For each held-out image, how much further the nearest wrong class is than its own, as a log ratio.

    Accuracy would not do: a few dozen images are often all right, both before and after.
    """
    features = F.normalize(features)
    moments = Moments.of(features[~held_out], labels[~held_out], int(labels.max()) + 1)
    gaussians = Gaussians.solve(moments, only_scores=True)
    whitened = gaussians.whitened(features[held_out])
    log_distances = torch.cdist(whitened, gaussians.means).clamp(min=1e-6).log()
    own = labels[held_out].unsqueeze(1)
    return log_distances.scatter(1, own, torch.inf).amin(dim=1) - log_distances.gather(1, own).squeeze(1)
