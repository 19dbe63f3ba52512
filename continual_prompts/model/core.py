"""The model's state, and the one way in which it changes."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from ..data.images.preprocessing import Preprocessing
from ..learning.active_task import ActiveTask
from ..methods.base import Method
from ..methods.config import MethodConfig
from ..methods.registry import method_for
from ..predicting.predictor import Predictor
from ..state.acceptance import STALE
from ..state.model_state import ModelState
from ..storage.manifest import Measurement
from ..utils.modules import CopyableLock, GuardedModule

logger = logging.getLogger(__name__)


class ModelCore(GuardedModule):
    trainable_prefix = "active_task.trainable."

    def __init__(self, method: Method[Any], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        self.predictor = Predictor(method)  # holds the state, so that a change is one assignment
        self.active_task: ActiveTask | None = None  # from `begin_task` to `end_task`
        self._change_lock = CopyableLock()
        self.measurements: dict[tuple[str, ...], Measurement] = {}  # the last evaluation, by its state's history
        self._fix_settings()

    @property
    def method(self) -> Method[Any]:
        return self.predictor.method

    @property
    def state(self) -> ModelState:
        return self.predictor.state

    @property
    def config(self) -> MethodConfig:
        """The method's settings. Only a few can change once the model exists."""
        return self.method.config

    @property
    def class_names(self) -> list[str]:
        """The classes, in the order of the logits."""
        return (self.active_task or self.predictor).method.class_names

    @property
    def id2label(self) -> dict[int, str]:
        """Each class's name by its place among the logits, as transformers' classifiers have it."""
        return dict(enumerate(self.class_names))

    @property
    def label2id(self) -> dict[str, int]:
        """The reverse of `id2label`."""
        return {name: index for index, name in self.id2label.items()}

    @property
    def task_names(self) -> list[str]:
        """The tasks, oldest first."""
        open_tasks = [self.active_task.task.name] if self.active_task else []
        return self.state.task_names + open_tasks

    @property
    def threshold(self) -> float | None:
        """The least score that gets a label, from the last `ContinualTrainer.calibrate`. None if there was none."""
        acceptance = self.predictor.acceptance
        return acceptance.score if acceptance else None

    @property
    def needs_calibrating(self) -> bool:
        """Whether the model has changed since `calibrate`. Its threshold still applies, but promises no error rate."""
        return self.predictor.is_stale

    @property
    def device(self) -> torch.device:
        """Where the model computes. `model.to(device)` moves it."""
        return self.method.backbone.device

    @contextmanager
    def changing(self, action: str) -> Iterator[ModelState]:
        """The state to change. Another thread's change waits for this block, and its predictions do not."""
        with self._change_lock:
            self._require_no_open_task(action)
            if self.state.is_inference_only:
                raise ValueError("This copy of the model was saved only to predict. Load the whole one to change it.")
            yield self.state

    def commit(self, state: ModelState) -> None:
        """Make `state` the model's, in one assignment."""
        was_stale = self.needs_calibrating
        self.predictor = Predictor(self.method.with_state(state))
        if self.needs_calibrating and not was_stale:
            logger.warning(STALE)

    def __repr__(self) -> str:
        identity = self.method.backbone.identity
        parts = [
            f"method={method_for(self.config).name!r}",
            f"classifier={self.config.classifier!r}",
            f"base={identity.name or identity.architecture!r}",
            f"image_size={self.preprocessing.size}",
            f"classes={len(self.class_names)}",
            f"tasks={len(self.task_names)}",
            f"device={str(self.device)!r}",
        ]
        return f"{type(self).__name__}({', '.join(parts)})"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._change_lock:
            super()._apply(fn, recurse)
            self.predictor = Predictor(self.method)  # the classifier follows the backbone's device
        return self

    def get_extra_state(self) -> Tensor:
        """Puts a digest of all that was learned into the state dict, since most of it is not there itself."""
        return torch.tensor(list(hashlib.sha256(repr(self.state.history).encode()).digest()), dtype=torch.uint8)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._fix_settings()

    def _fix_settings(self) -> None:
        self.config.fix(self.config.adjustable)
        self.preprocessing.fix()

    def _require_no_open_task(self, action: str) -> None:
        if active := self.active_task:
            raise RuntimeError(f"The task {active.task.name!r} is open. Call end_task or cancel_task, then {action}.")
