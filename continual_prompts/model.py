"""`ContinualModel`: a frozen base model, and all that it has been taught."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypedDict, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from .active_task import ActiveTask, sum_losses
from .adaptation import Outcome
from .backbones import Backbone
from .backbones.identity import load_processor, load_tokenizer
from .data.images import ImageSource
from .data.names import RETIRED, clean_name
from .data.pixels import pixel_batches, pixel_values
from .data.preprocessing import Preprocessing
from .data.sources import load_images
from .methods.base import Batch, Method
from .methods.config import Classifier, MethodConfig
from .methods.predictor import Predictor, empty_state
from .methods.registry import method_for, method_named
from .state import edits
from .state.model_state import ModelState
from .storage import folder, hub
from .storage.files import Bundle
from .storage.manifest import Measurement, setting_checksums
from .storage.state_files import bundle_state, load_state, saved_tokenizer
from .task_records import with_named_classes
from .utils.devices import quickest_batch_size
from .utils.guards import GuardedModule
from .utils.locks import CopyableLock
from .utils.processes import Processes, is_main_process
from .utils.settings import Count, Fraction, checked
from .utils.tensors import Tensors


class Prediction(TypedDict):
    label: str | None
    score: float


@dataclass
class ContinualOutput:
    logits: Tensor  # [images, classes], in the order of `class_names`
    loss: Tensor | None = None
    losses: Tensors | None = None  # the named parts of `loss`


class ContinualModel(GuardedModule):
    """Made by `get_continual_model` or `from_pretrained`."""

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
        return self.method.config

    @property
    def class_names(self) -> list[str]:
        return (self.active_task or self.predictor).method.class_names

    @property
    def task_names(self) -> list[str]:
        open_tasks = [self.active_task.task.name] if self.active_task else []
        return self.state.task_names + open_tasks

    @property
    def device(self) -> torch.device:
        return self.method.backbone.device

    # Predicting

    def preprocess(self, images: Sequence[ImageSource]) -> Tensor:
        """Float32 pixel values on the CPU, for image or clip paths, PIL images or uint8 arrays.

        They are [images, 3, size, size], or with a clip among them [images, frames, 3, size, size].
        """
        return pixel_values(self.preprocessing, _listed(images))

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> ContinualOutput:
        """Logits, and the loss for `labels` that index `class_names`. During a task, only its classes compete."""
        size = self.preprocessing.size
        if (
            pixel_values.ndim not in (4, 5)
            or pixel_values.shape[-3:] != (3, size, size)
            or not pixel_values.is_floating_point()
        ):
            raise ValueError(f"pixel_values must be float [images, 3, {size}, {size}], as preprocess() makes them.")
        pixel_values = pixel_values.to(self.device, torch.float32)
        if active := self.active_task:
            own_labels = None if labels is None else active.own_labels(labels)
            own_logits, losses = active(Batch(pixel_values, own_labels))
            logits = active.among_all_classes(own_logits)
        else:
            logits = self.classify(pixel_values)["logits"]
            losses = {} if labels is None else {"classification": F.cross_entropy(logits, labels.to(self.device))}
        return ContinualOutput(logits) if labels is None else ContinualOutput(logits, sum_losses(losses), losses)

    def classify(self, pixel_values: Tensor) -> Tensors:
        """The "logits", and those of the method's partial classifiers, from the finished tasks."""
        return self.predictor.classify(pixel_values)

    @torch.no_grad()
    def predict(
        self,
        images: Sequence[ImageSource],
        top_k: int = 1,
        threshold: float | None = None,
        batch_size: int | None = None,
    ) -> list[list[Prediction]]:
        """For each image its `top_k` classes, best first. A label whose score is under `threshold` is None."""
        batch_size = quickest_batch_size(self.device) if batch_size is None else batch_size
        top_k = checked("top_k", top_k, Count)
        batch_size = checked("batch_size", batch_size, Count)
        threshold = checked("threshold", threshold or 0, Fraction)
        images = _listed(images)
        predictor = self.predictor  # the same for all batches, whatever another thread does to the model
        names = predictor.state.class_names
        predictions: list[list[Prediction]] = []
        for batch in pixel_batches(self.preprocessing, images, batch_size, self.device):
            logits = predictor.classify(batch)["logits"]
            best = logits.softmax(dim=1).topk(min(top_k, len(names)))
            for scores, ids in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                ranked = zip(scores, ids, strict=True)
                predictions.append([{"label": names[i] if p >= threshold else None, "score": p} for p, i in ranked])
        return predictions

    # Learning, in a loop of your own

    def begin_task(self, data: Any, name: str | None = None, *, processes: Processes | None = None) -> None:
        """Add the task's classes and its trainable parameters."""
        with self.changing("begin another"):
            images = load_images(data)
            active = ActiveTask.begin(self.method, self.preprocessing, images, name, processes or Processes())
            self.active_task = active.train(self.training)

    def set_progress(self, share: float) -> None:
        """Tell the method what share of the task's steps is done. Some have phases, such as a gate that hardens."""
        self._open_task().set_progress(share)

    def end_task(self, data: Any) -> Outcome | None:
        """Keep what was trained. If this fails, the model is as it was before `begin_task`.

        Returns:
            With `adapt_every_task`, what became of the features: "adapted", "too small" or "no gain".
        """
        active = self._open_task()
        images = load_images(data)
        active.check_same_classes(images)
        try:
            self.commit(active.finish(images))
        finally:
            self.cancel_task()
        return active.outcome

    def cancel_task(self) -> None:
        """Go back to how the model was before `begin_task`."""
        self.active_task = None

    def print_trainable_parameters(self) -> None:
        trainable = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        total = sum(parameter.numel() for parameter in self.parameters())
        note = "" if self.active_task else " (a task's parameters exist from begin_task to end_task)"
        share = 100 * trainable / total
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {share:.4f}{note}")

    # Looking after it

    def add_classes(self, names: Iterable[str], task_name: str | None = None) -> None:
        """Learn classes from their names alone, as one task. It needs ProTPS or zero-shot, on CLIP or SigLIP.

        With the Gaussian classifier, images that are taught before or afterwards sharpen a class.
        """
        with self.changing("add classes"):
            self.commit(with_named_classes(self.method, names, task_name))

    def rename_class(self, name: str, new_name: str) -> None:
        """If `new_name` is another class of this model, the two become one."""
        self._relabel(name, clean_name(new_name))

    def retire_class(self, name: str) -> None:
        """Never answer `name` again. If it is taught again later, it starts afresh."""
        self._relabel(name, RETIRED)

    def undo_task(self) -> None:
        """Go back to before the last task, but keep what has been renamed or retired since."""
        with self.changing("undo") as state:
            self.commit(edits.undo(state, empty_state(self.method)))

    def _relabel(self, name: str, new_name: str) -> None:
        with self.changing("change a class") as state:
            self.commit(edits.relabel(state, name, new_name, self.method.regrouped_state))

    # Saving and loading

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Save to a new or empty folder, or to this model's own. Of several processes, only the main one writes."""
        self._require_no_open_task("save")
        if is_main_process():
            folder.write_folder(Path(save_directory).expanduser(), self.bundle())

    def push_to_hub(
        self, repo_id: str, *, private: bool | None = None, token: hub.Token = None, commit_message: str | None = None
    ) -> str | None:
        """Upload what is new in one commit, and return its URL. Of several processes, only the main one does."""
        self._require_no_open_task("push")
        if not is_main_process():
            return None
        return hub.push(self.bundle(), repo_id, private=private, token=token, message=commit_message)

    @classmethod
    def from_pretrained(
        cls,
        base: nn.Module,
        path_or_repo: str | Path,
        *,
        revision: str | None = None,
        token: hub.Token = None,
    ) -> Self:
        """Load onto `base`, which must have the weights that the model learned on."""
        saved = hub.open_model(path_or_repo, revision, token)
        manifest = saved.manifest
        config = method_named(manifest.method).config_class.from_dict(manifest.config)
        method = _build_method(base, config)
        method.backbone.adopt_identity(manifest.base)

        def was_saved_again() -> bool:
            return saved.is_local and hub.open_model(path_or_repo).manifest != manifest

        try:
            state = load_state(saved, method.state)
            if method.reads_text:
                method.backbone.text.set_tokenizer(saved_tokenizer(saved))
        except FileNotFoundError:
            if not was_saved_again():
                raise
        if was_saved_again():  # and may have deleted files that we have not got hold of
            return cls.from_pretrained(base, path_or_repo)
        model = cls(method.with_state(state), manifest.preprocessing)
        if manifest.measurement:
            model.measurements = {state.history: manifest.measurement}
        return model

    # For the trainer and the commands

    @contextmanager
    def changing(self, action: str) -> Iterator[ModelState]:
        """The state to change. Another thread's change waits for this block, and its predictions do not."""
        with self._change_lock:
            self._require_no_open_task(action)
            yield self.state

    def commit(self, state: ModelState) -> None:
        """Make `state` the model's, in one assignment."""
        self.predictor = Predictor(self.method.with_state(state))

    def bundle(self) -> Bundle:
        """The model's files."""
        method = self.method
        name = method_for(self.config).name
        config = self.config.from_dict(self.config.to_dict()).to_dict()  # only what will load again
        fixed = {setting: value for setting, value in config.items() if setting not in self.config.adjustable}
        return bundle_state(
            method.state,
            tokenizer=method.backbone.text.tokenizer_json if method.reads_text else None,
            method=name,
            config=config,
            preprocessing=self.preprocessing,
            base=method.backbone.identity,
            setting_checksums=setting_checksums(name, fixed, self.preprocessing),
            measurement=self.measurements.get(method.state.history),
        )

    # As an `nn.Module`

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

    def _open_task(self) -> ActiveTask:
        if self.active_task is None:
            raise RuntimeError("No task is open. Call begin_task first.")
        return self.active_task


class AutoContinualModel:
    """Loads a saved model together with its base."""

    @staticmethod
    def from_pretrained(
        path_or_repo: str | Path, *, revision: str | None = None, token: hub.Token = None
    ) -> ContinualModel:
        manifest = hub.open_model(path_or_repo, revision, token).manifest
        method_named(manifest.method)  # fail before the base is downloaded
        return ContinualModel.from_pretrained(manifest.base.load(token), path_or_repo, revision=revision, token=token)


def get_continual_model(model: nn.Module, config: MethodConfig, processor: Any = None) -> ContinualModel:
    """Wrap an image encoder of transformers, which stays unchanged. `processor` defaults to the model's own."""
    method = _build_method(model, config)
    backbone = method.backbone
    processor = load_processor(backbone.name, backbone.revision) if processor is None else processor
    if method.reads_text:
        backbone.text.set_tokenizer(load_tokenizer(processor, backbone.name, backbone.revision))
    preprocessing = Preprocessing.from_processor(processor, config.image_size, config.center_crop, config.pixel_range)
    backbone.image.check_size(preprocessing.size)
    method.config.image_size = preprocessing.size
    return ContinualModel(method, preprocessing)


def _build_method(base: nn.Module, config: MethodConfig) -> Method[Any]:
    method_class = method_for(config).method_class
    config = replace(config)  # our own copy, checked again, in which defaults get resolved
    config.classifier = cast(Classifier, str(config.classifier))  # a default is now a choice
    method = method_class(config, Backbone(base, reads_text=method_class.reads_text))
    return method.with_state(empty_state(method))


def _listed(images: Any) -> list[ImageSource]:
    is_one_array = isinstance(images, np.ndarray) and images.ndim < 4
    if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
        raise TypeError("Pass a list of images, even for one: [image].")
    return list(images)
