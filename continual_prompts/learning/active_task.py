"""One task, from its beginning to its end. The model's own state is not touched until the result is complete."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..backbones.lora import ALL_ATTENTION, Placement
from ..classifiers.base import TaskFeatures
from ..classifiers.moments import Drift
from ..classifiers.scaled import TwoPassClassifier
from ..data.passes import TaskData, TaskImages
from ..methods.base import Batch, Learner, Look, Method, encode_under, showing, written_state
from ..methods.probes import LoraLearner
from ..state.model_state import ModelState
from ..state.task import Task, ids_of
from ..utils.devices import full_precision
from ..utils.tensors import Tensors
from .plan import TaskPlan
from .records import finished_task, recorded

Outcome = Literal["adapted", "too small", "no gain"]


@dataclass(frozen=True)
class HeldOutAccuracy:
    """How well a task's classes are told apart from all the model's, on images that were held out from its training.

    Those come from the task's own data, so expect less on another camera or day. It says nothing of earlier classes.

    Attributes:
        accuracy: With the features as the task left them.
        without_adapting: With the features as they were before it.
        images: Those that were held out. With a few dozen, the accuracy is off by 10 points or so.

    Example:
        ```python
        if held_out := trainer.train_task("photos/autumn").held_out:
            print(f"{held_out.accuracy:.0%} of {held_out.images} images")
        ```
    """

    accuracy: float
    without_adapting: float
    images: int


class Trainable(nn.Module):
    """A task's trainable parameters and nothing frozen, so it is all that Accelerate has to wrap."""

    def __init__(self, learner: Learner | None, lora: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.learner = learner
        self.lora = nn.ParameterDict(lora)

    def parameter_groups(self, learning_rate: float, lora_learning_rate: float) -> list[dict[str, Any]]:
        assert self.learner is not None
        by_rate = defaultdict(list)
        for name, parameter in self.learner.named_parameters():
            by_rate[learning_rate * self.learner.relative_rate(name)].append(parameter)
        for parameter in self.lora.values():
            by_rate[lora_learning_rate].append(parameter)
        return [{"params": parameters, "lr": rate} for rate, parameters in by_rate.items()]


class ActiveTask(nn.Module):
    """The task that is being learned. Dropping it cancels the task.

    This one serves a method's own classifier, for which only the first task trains a LoRA. The other modes extend it.

    Attributes:
        method: A working copy of the model's method, for which `task` is open.
        training_data: `data`, less any images that are held out to judge the result.
        outcome: What became of the features, once the task has finished in a model that adapts to every task.
        held_out: How well it then tells the images that were held out, if any were.
    """

    sees_known_images: ClassVar[bool] = True  # a method's own head needs all the classes that it was given to compete

    def __init__(self, method: Method[Any], plan: TaskPlan, images: TaskImages, name: str) -> None:
        """Encode the queries, and make the learner and the LoRA."""
        super().__init__()
        self.plan = plan
        self.task = task = Task.following(plan.before.entries, name, plan.taught.class_names, plan.images)
        self.outcome: Outcome | None = None
        self.held_out: HeldOutAccuracy | None = None
        method.check_task(task)
        state, queries = self._first_queries(method, images)
        self.data = images.with_queries(queries, plan.is_new)
        self.training_data = self._training_data()
        self.method = showing(method, state, task)
        learner = self.method.begin_task(task, self.training_data)
        self._has_own_learner = learner is not None
        rank = method.config.lora_rank or 0
        lora: dict[str, nn.Parameter] = {}
        if learner is None and rank and self._changes_features() and queries.numel():
            learner = LoraLearner(task, self.training_data, method.backbone.image.feature_size)
        if learner is not None and self._changes_features():
            self.method.backbone, lora = self.method.backbone.with_new_lora(rank, self._lora_placement())
        self.trainable = Trainable(learner, lora).to(images.device)

    @classmethod
    def images_to_train_on(cls, method: Method[Any], plan: TaskPlan) -> int:
        """Foreseen without encoding anything. A method that has a learner is taken to train it."""
        has_learner = type(method).begin_task is not Method.begin_task and not plan.before.mixes_names
        has_lora = method.config.lora_rank and not plan.before.tasks
        has_rivals = len(plan.taught.class_names) > 1 or method.reads_text
        return len(plan.taught) if (has_learner or has_lora) and has_rivals else 0

    @property
    def learner(self) -> Learner:
        if self.trainable.learner is None:
            raise RuntimeError("This method has nothing to train for this task. Go on to end_task.")
        return self.trainable.learner

    @property
    def trains(self) -> bool:
        return self.trainable.learner is not None

    @property
    def is_worth_training(self) -> bool:
        """A text prompt goes unused once names take over."""
        return self.trains and not self.plan.before.mixes_names

    def forward(self, batch: Batch, earlier_features: Tensor) -> tuple[Tensor, Tensors]:
        """Logits and losses. `earlier_features` are the images' queries from before the task."""
        return self.learner(self.method.backbone, batch)

    def own_loop_step(self, pixel_values: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensors]:
        """`forward` for a user's loop, which has only pixels."""
        return self.learner(self.method.backbone, Batch(pixel_values, labels))

    def set_progress(self, share: float) -> None:
        if self.trains:
            self.learner.set_progress(share)

    def own_labels(self, labels: Tensor) -> Tensor:
        """From indices into all the model's classes, to indices into this task's."""
        labels = labels.cpu().long()
        ids, places = self.task.class_ids.sort()
        if not torch.isin(labels, ids).all():
            raise ValueError(
                f"labels must index class_names, and belong to the open task: {self.task.class_ids.tolist()!r:.200}."
            )
        return places[torch.searchsorted(ids, labels)].to(self.method.backbone.device)

    def among_all_classes(self, logits: Tensor) -> Tensor:
        lowest = logits.new_full((len(logits), len(self.method.class_names)), torch.finfo(logits.dtype).min)
        return lowest.index_copy(1, self.task.class_ids.to(logits.device), logits)

    @torch.no_grad()
    def finish(self, plan: TaskPlan, steps: int = 0) -> ModelState:
        """The model's state with this task in it. In a user's loop, `plan` may be of other images of its classes."""
        _require_finite(self.trainable.parameters(), "weights")
        self.eval()
        with full_precision(self.method.backbone.device):
            state = self._finished(plan)
        return recorded(replace(state, steps_taken=state.steps_taken + steps))

    def _first_queries(self, method: Method[Any], images: TaskImages) -> tuple[ModelState, Tensor]:
        """The state to learn from, and the images' queries in it."""
        return method.state, _queries(method, images)

    def _lora_placement(self) -> Placement:
        return ALL_ATTENTION

    def _training_data(self) -> TaskData:
        return self.data

    def _changes_features(self) -> bool:
        """Whether the task trains a LoRA, if the model has any. It needs classes to tell apart."""
        return bool(self.method.config.lora_rank) and self.task.index == 0 and len(self.task.class_names) > 1

    def _finished(self, plan: TaskPlan) -> ModelState:
        method = self.method
        lora = self._trained_lora()
        if lora:
            method.backbone = method.backbone.with_frozen_loras([lora])
        # A method with image prompts asks its query of the plain backbone. For the others, a LoRA moves it.
        self._take_final_data(plan, is_stale=bool(lora) and not method.prompts_images)
        return self._with_task(method, self._kept_tensors(method) | lora)

    def _take_final_data(self, plan: TaskPlan, *, is_stale: bool) -> None:
        """Make `data` the plan's images, with their queries as the working method now makes them."""
        data = self.data = replace(self.data, device=self.method.backbone.device)
        if is_stale or (plan.taught.hashes, plan.taught.labels) != (data.images.hashes, data.images.labels):
            data = replace(data, images=plan.taught, labels=ids_of(plan.taught.labels, self.method.class_names))
            self.data = data.with_queries(_queries(self.method, data), plan.is_new)

    def _kept_tensors(self, method: Method[Any]) -> Tensors:
        return method.end_task(self.task, self.data, self.learner if self._has_own_learner else None)

    def _trained_lora(self) -> Tensors:
        return {name: matrix.detach() for name, matrix in self.trainable.lora.items()}

    def _with_task(self, method: Method[Any], tensors: Tensors) -> ModelState:
        """`method`'s state with the task and its `tensors` in it, of which the classifier knows nothing yet."""
        finished = finished_task(self.task, tensors, self.data.images, self.data.is_new)
        # GPUs need not agree to the last bit, and the processes must go on with one model.
        finished = replace(finished, tensors=self.data.processes.gather(finished.tensors)[0])
        return written_state(method).after(self.plan.before, finished)

    def _new_features(self, features: Tensor, drift: Drift | None = None) -> TaskFeatures:
        """What a classifier learns, of a feature for each image."""
        return TaskFeatures(features, self.data.labels, self.task.class_ids, drift).where(self.data.is_new)


class FirstTaskAdapts(ActiveTask):
    """Only the first task adapts the features, and one of our classifiers learns them."""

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


def sum_losses(losses: Tensors) -> Tensor:
    return torch.stack([loss.float() for loss in losses.values()]).sum()


def encoded(method: Method[Any], images: TaskImages, task_index: int | None, look: Look = "whole") -> Tensor:
    """Every image's feature under one finished task's prompt, or under none."""
    with full_precision(images.device):
        features = images.encode(partial(encode_under, method, task_index, look=look))
    _require_finite([features], "features")
    return features


def _queries(method: Method[Any], images: TaskImages) -> Tensor:
    classifier = method.state.classifier
    if classifier is None and not method.reads_queries:
        return torch.empty(len(images), 0)
    return encoded(method, images, classifier.query_task if classifier else None)


def _require_finite(tensors: Iterable[Tensor], kind: str) -> None:
    """By their norm, since a huge number is finite, but what is computed from it is not."""
    if not all(tensor.norm().isfinite() for tensor in tensors):
        raise FloatingPointError(f"Training left {kind} that are huge or not finite. Try a lower learning rate.")
