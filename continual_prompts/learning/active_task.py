"""One task, from its beginning to its end. The model's own state is not touched until the result is complete."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.lora import ATTENTION, ATTENTION_AND_MLP, scaled_lora
from ..classifiers.base import TaskFeatures
from ..classifiers.drift import Drift
from ..data.images.preprocessing import Preprocessing
from ..data.labelled import LabelledImages
from ..data.names import refuse_lookalikes, refuse_respellings
from ..data.passes import TaskData, TaskImages
from ..methods.base import Batch, Learner, Method
from ..predicting.predictor import Predictor, same_task
from ..state import known_images
from ..state.model_state import ADAPTED, ModelState
from ..state.task import Task
from ..utils.processes import Processes
from ..utils.tensors import Tensors
from .adaptation import EXPLANATIONS, Adaptation, Outcome, held_out_images, helps
from .records import finished_task, name_for_task, recorded
from .reused_names import refuse_reused_names

logger = logging.getLogger(__name__)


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

    Attributes:
        before: The model's state when the task began.
        method: A working copy of the model's method, for which `task` is open.
        adaptation: None, unless the model adapts to every task, and this one is large enough.
        training_data: `data`, less the images that are held out to judge the adaptation.
        outcome: What became of the features, once the task has finished in a model that adapts to every task.
    """

    def __init__(
        self,
        before: ModelState,
        task: Task,
        method: Method[Any],
        data: TaskData,
        trainable: Trainable,
        adaptation: Adaptation | None,
    ) -> None:
        super().__init__()
        self.before = before
        self.task = task
        self.method = method
        self.data = data
        self.trainable = trainable
        self.adaptation = adaptation
        self.is_held_out = _held_out(data, adaptation)
        self.training_data = data.where(~self.is_held_out)
        self.outcome: Outcome | None = None
        may_be_dropped = self.trains and method.config.adapt_every_task
        self._untrained = copy.deepcopy(self.learner.state_dict()) if may_be_dropped else {}

    @classmethod
    def begin(
        cls,
        method: Method[Any],
        preprocessing: Preprocessing,
        images: LabelledImages,
        name: str | None,
        processes: Processes,
        same_classes: bool,
    ) -> Self:
        """Encode the queries, and make the learner and the LoRA."""
        before = method.state
        refuse_lookalikes(images.class_names, known=before.class_names)
        refuse_respellings(set(images.class_names).difference(before.class_names), before.named_classes)
        before.training.get()  # a damaged file must stop us now, and not after training
        is_new = torch.tensor(known_images.new_among(images, before))
        name = name_for_task(before.task_names, name)
        task = Task.following(before.entries, name, images.class_names, int(is_new.sum()))
        method.check_task(task)

        device = method.backbone.device
        task_images = TaskImages(images, _labels(task, images), preprocessing, device, processes)
        if not same_classes:
            refuse_reused_names(Predictor(method), task_images, is_new)
        state, queries = _choose_queries(method, task, task_images, is_new)
        data = task_images.with_queries(queries, is_new)

        config = method.config
        adaptation = Adaptation.of(method, task) if config.adapt_every_task and method.adapts_features(task) else None
        is_held_out = _held_out(data, adaptation)
        adaptation = adaptation if is_held_out.any() else None  # as when each class is a single scene
        working = method.with_state(state, open_task=task)
        learner = working.begin_task(task, data.where(~is_held_out))
        lora: dict[str, nn.Parameter] = {}
        if learner is not None and (adaptation or working.trains_lora(task)):
            roles = ATTENTION_AND_MLP if adaptation else ATTENTION
            working.backbone, lora = working.backbone.with_new_lora(config.lora_rank, roles)
        return cls(before, task, working, data, Trainable(learner, lora).to(device), adaptation)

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
        """An image prompt goes unused if its task is too small to adapt to, and a text prompt once names take over."""
        is_too_small = self.method.config.adapt_every_task and self.adaptation is None
        return self.trains and not (is_too_small and self.method.prompts_images) and not self.before.mixes_names

    @property
    def reads_pixels(self) -> bool:
        return self.learner.reads_pixels or len(self.trainable.lora) > 0

    def forward(self, batch: Batch, earlier_features: Tensor) -> tuple[Tensor, Tensors]:
        """Logits and losses. `earlier_features` are the images' queries from before the task."""
        backbone = self.method.backbone
        if not (self.adaptation and self.adaptation.distillation):
            return self.learner(backbone, batch)
        with backbone.recording_features() as passes:
            logits, losses = self.learner(backbone, batch)
        return logits, losses | {"distillation": self.adaptation.loss(passes[0], earlier_features)}

    def own_loop_step(self, pixel_values: Tensor, labels: Tensor | None) -> tuple[Tensor, Tensors]:
        """`forward` for a user's loop, which also passes the held-out images. Those get logits, but add no loss.

        An image is taken for the one whose query is nearest to its own, so it may have been augmented.
        """
        backbone = self.method.backbone
        if not self.adaptation or labels is None:
            return self.learner(backbone, Batch(pixel_values, labels))
        with torch.no_grad():
            earlier = self.adaptation.earlier_features(pixel_values)
        nearest = (earlier.float().cpu() @ F.normalize(self.data.queries).T).argmax(dim=1)
        is_held_out = self.is_held_out[nearest].to(labels.device)
        if is_held_out.all():
            logits, losses = self(Batch(pixel_values, labels), earlier)
            return logits, {name: 0 * loss for name, loss in losses.items()}
        trains = ~is_held_out
        trained, losses = self(Batch(pixel_values[trains], labels[trains]), earlier[trains])
        logits = trained.new_zeros(len(labels), trained.shape[1]).index_put((trains,), trained)
        if is_held_out.any():
            with torch.no_grad():
                held_out, _ = self.learner(backbone, Batch(pixel_values[is_held_out], None))
            logits = logits.index_put((is_held_out,), held_out)
        return logits, losses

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

    def check_same_classes(self, images: LabelledImages) -> None:
        if set(images.class_names) != set(self.task.class_names):
            raise ValueError("end_task needs data with the same classes as begin_task had.")

    @torch.no_grad()
    def finish(self, images: LabelledImages, steps: int = 0) -> ModelState:
        """The model's state with this task in it."""
        _require_finite(self.trainable.parameters(), "weights")
        self.eval()
        with _full_precision(self.method.backbone.device):
            state = self._adapted(images) if self.method.config.adapt_every_task else self._frozen(images)
        return recorded(replace(state, steps_taken=state.steps_taken + steps))

    def _frozen(self, images: LabelledImages) -> ModelState:
        """For a model whose features only the first task changes."""
        method = self.method
        lora = self._trained_lora()
        if lora:
            method.backbone = method.backbone.with_frozen_loras([lora])
        # A method with image prompts asks its query of the plain backbone. For the others, a LoRA moves it.
        data = self._final_data(images, is_stale=bool(lora) and not method.prompts_images)
        tensors = method.end_task(self.task, data, self.trainable.learner)
        state = self._with_task(method, tensors | lora, data)
        return _teach_classifier(method.with_state(state), self.task, data)

    def _adapted(self, images: LabelledImages) -> ModelState:
        """With the task's change to the features if that helps, and otherwise with the features as they were."""
        method = self.method
        method.backbone = method.backbone.with_frozen_loras(self.before.loras)
        data = self._final_data(images, is_stale=False)
        state = None
        self.outcome = "too small"
        if self.adaptation and self.trains and method.adapts_features(replace(self.task, images=len(data))):
            state = self._with_change(data, self.adaptation.share)
            self.outcome = "adapted" if state else "no gain"
        logger.info("Learned %s. %s", self.task.name, EXPLANATIONS[self.outcome])
        return state or self._without_change(data)

    def _with_change(self, data: TaskData, share: float) -> ModelState | None:
        """The state with a `share` of what was trained, or None if that does not help."""
        trial = self.method.with_state(self.method.written_state(), self.task)  # which `end_task` may write to
        tensors = trial.damped(trial.end_task(self.task, data, self.learner), share)
        tensors |= scaled_lora(self._trained_lora(), share) | {ADAPTED: torch.tensor(True)}
        state = self._with_task(trial, tensors, data)
        moved = _encode(trial.with_state(state), data, self.task.index)
        if not helps(data.queries, moved, data.labels, _held_out(data, self.adaptation)):
            return None
        assert state.classifier is not None
        drift = Drift.fit(data.queries, moved) if self.before.tasks else None
        features = TaskFeatures(moved, data.labels, self.task.class_ids, drift)
        classifier = replace(state.classifier, query_task=self.task.index)
        return replace(state, classifier=classifier.learn(features.where(data.is_new), None))

    def _without_change(self, data: TaskData) -> ModelState:
        """The state with the task's classes, in the features as they were."""
        if self.trains and self.method.prompts_images:  # or later tasks would start from the prompt that was dropped
            self.learner.load_state_dict(self._untrained)
        state = self._with_task(self.method, self.method.end_task(self.task, data, self.trainable.learner), data)
        assert state.classifier is not None
        features = TaskFeatures(data.queries, data.labels, self.task.class_ids)
        return replace(state, classifier=state.classifier.learn(features.where(data.is_new), None))

    def _trained_lora(self) -> Tensors:
        return {name: matrix.detach() for name, matrix in self.trainable.lora.items()}

    def _with_task(self, method: Method[Any], tensors: Tensors, data: TaskData) -> ModelState:
        """`method`'s state with the task and its `tensors` in it, of which the classifier knows nothing yet."""
        finished = finished_task(self.task, tensors, data.images, data.is_new)
        # GPUs need not agree to the last bit, and the processes must go on with one model.
        finished = replace(finished, tensors=data.processes.gather(finished.tensors)[0])
        return method.written_state().after(self.before, finished)

    def _final_data(self, images: LabelledImages, *, is_stale: bool) -> TaskData:
        """`images`, with their queries as the working method now makes them."""
        data = replace(self.data, device=self.method.backbone.device)
        if not is_stale and images.hashes == data.images.hashes and images.labels == data.images.labels:
            return data
        data = replace(data, images=images, labels=_labels(self.task, images))
        is_new = torch.tensor(known_images.new_among(images, self.before))
        return data.with_queries(_queries(self.method, data), is_new)


def sum_losses(losses: Tensors) -> Tensor:
    return torch.stack([loss.float() for loss in losses.values()]).sum()


def _held_out(data: TaskData, adaptation: Adaptation | None) -> Tensor:
    return held_out_images(data) if adaptation else torch.zeros_like(data.is_new)


def _require_finite(tensors: Iterable[Tensor], kind: str) -> None:
    """By their norm, since a huge number is finite, but what is computed from it is not."""
    if not all(tensor.norm().isfinite() for tensor in tensors):
        raise FloatingPointError(f"Training left {kind} that are huge or not finite. Try a lower learning rate.")


def _labels(task: Task, images: LabelledImages) -> Tensor:
    ids = dict(zip(task.class_names, task.class_ids.tolist(), strict=True))
    return torch.tensor([ids[label] for label in images.labels])


def _encode(method: Method[Any], images: TaskImages, task_index: int | None) -> Tensor:
    """Every image's feature under one finished task's prompt, or under none."""

    def encode(pixel_values: Tensor) -> Tensor:
        return method.encode(pixel_values, None if task_index is None else same_task(pixel_values, task_index))

    with _full_precision(images.device):
        features = images.encode(encode)
    _require_finite([features], "features")
    return features


def _queries(method: Method[Any], images: TaskImages) -> Tensor:
    classifier = method.state.classifier
    if classifier is None and not method.reads_queries:
        return torch.empty(len(images), 0)
    return _encode(method, images, classifier.query_task if classifier else None)


def _choose_queries(method: Method[Any], task: Task, images: TaskImages, is_new: Tensor) -> tuple[ModelState, Tensor]:
    """The task's queries, and the state to learn from. The second task settles how queries are made."""
    state = method.state
    if not (task.index == 1 and state.classifier and state.classifier.second and state.classifier.query_task is None):
        return state, _queries(method, images)
    plain = TaskFeatures(_encode(method, images, None), images.labels, task.class_ids)
    prompted = plain._replace(features=_encode(method, images, 0))
    with _full_precision(images.device):
        classifier = state.classifier.with_better_query(plain.where(is_new), prompted.where(is_new))
    chosen = plain if classifier.query_task is None else prompted
    return replace(state, classifier=classifier), chosen.features


def _teach_classifier(method: Method[Any], task: Task, data: TaskData) -> ModelState:
    """`method` has the task's final prompt, and a classifier that does not know the task yet."""
    state = method.state
    if state.classifier is None:
        return state
    queries = TaskFeatures(data.queries, data.labels, task.class_ids)
    prompted = None
    if method.prompts_images:
        prompted = queries._replace(features=_encode(method, data, task.index)).where(data.is_new)
    return replace(state, classifier=state.classifier.learn(queries.where(data.is_new), prompted))


def _full_precision(device: torch.device) -> torch.autocast:
    """What is stored must not depend on an autocast block that the caller's loop is in."""
    return torch.autocast(device.type, enabled=False)
