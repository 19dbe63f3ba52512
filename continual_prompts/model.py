"""`ContinualModel`: a frozen base model, and all that it has been taught."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .archive import Archive
from .backbones import Backbone
from .backbones.identity import load_processor, load_tokenizer
from .data.batches import in_threads
from .data.images import ImageSource
from .data.names import RETIRED, clean_name, refuse_lookalikes
from .data.preprocessing import Preprocessing
from .data.sources import load_images
from .devices import quickest_batch_size, send
from .lesson import Lesson, sum_losses
from .methods.base import Batch, Method
from .methods.config import MethodConfig
from .methods.knowledge import Tensors
from .methods.registry import method_for, method_named
from .methods.statistics_classifier import StatisticsClassifier
from .processes import Processes, is_main_process
from .settings import Count, Share, checked, refuse_unknown
from .storage import folder, hub
from .storage.files import serialise
from .upkeep import relabelled


class Prediction(TypedDict):
    label: str | None
    score: float


@dataclass
class ContinualOutput:
    logits: Tensor  # [images, classes], in the order of `class_names`
    loss: Tensor | None = None
    losses: Tensors | None = None  # the named parts of `loss`


class ContinualModel(nn.Module):
    """Made by `get_continual_model` or `from_pretrained`."""

    def __init__(self, method: Method[Any], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.method, self.preprocessing = method, preprocessing
        self.statistics = StatisticsClassifier(method) if method.config.classifier == "statistics" else None
        self.lesson: Lesson | None = None  # the task being learned
        self.archive = Archive(method, preprocessing)

    @property
    def config(self) -> MethodConfig:
        return self.method.config

    @property
    def class_names(self) -> list[str]:
        return self.method.class_names

    @property
    def task_names(self) -> list[str]:
        return [task.name for task in self.method.tasks]

    @property
    def device(self) -> torch.device:
        return self.method.backbone.device

    # Predicting

    def preprocess(self, images: Sequence[ImageSource]) -> Tensor:
        """Float32 pixel values on the CPU, for image or clip paths, PIL images or uint8 arrays.

        They are [images, 3, size, size], or with a clip among them [images, frames, 3, size, size].
        """
        return self.preprocessing.pixel_values([self.preprocessing.frames(one) for one in _listed(images)])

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
        if self.lesson is not None:
            own_labels = None if labels is None else self.lesson.own_labels(labels)
            own_logits, losses = self.lesson(Batch(pixel_values, own_labels))
            logits = self.lesson.among_all_classes(own_logits)
        else:
            logits, losses = self.classify(pixel_values)["logits"], {}
            if labels is not None:
                losses["classification"] = nn.functional.cross_entropy(logits, labels.to(self.device))
        return ContinualOutput(logits) if labels is None else ContinualOutput(logits, sum_losses(losses), losses)

    def classify(self, pixel_values: Tensor) -> Tensors:
        """The "logits", and those of the method's partial classifiers."""
        self._require_idle("predict")
        if not self.class_names:
            raise ValueError("This model knows no classes yet. Teach it a task first.")
        if self.statistics:
            return {"logits": self.statistics.classify(pixel_values)}
        return self.method.classify(pixel_values)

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
        top_k, batch_size = checked("top_k", top_k, Count), checked("batch_size", batch_size, Count)
        threshold = checked("threshold", threshold or 0, Share)
        images, names = _listed(images), self.class_names
        batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
        predictions: list[list[Prediction]] = []
        for pixel_values in in_threads(self.preprocess, batches):
            best = self.classify(send(pixel_values, self.device))["logits"].softmax(dim=1).topk(min(top_k, len(names)))
            for scores, ids in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                ranked = zip(scores, ids, strict=True)
                predictions.append([{"label": names[i] if p >= threshold else None, "score": p} for p, i in ranked])
        return predictions

    # Learning. `ContinualTrainer` calls these, and so can a loop of your own.

    def begin_task(self, data: Any, name: str | None = None, *, processes: Processes | None = None) -> None:
        """Add the task's classes and its trainable parameters. `processes` is for the trainer."""
        self._require_idle("begin another")
        self.archive.fetch_memory()
        images, processes = load_images(data), processes or Processes()
        self.lesson = Lesson(self.method, self.statistics, self.preprocessing, images, name, processes)
        self.lesson.train(self.training)

    def set_progress(self, share: float) -> None:
        """Tell the method what share of the task's steps is done. Some have phases, such as a gate that hardens."""
        self._require_lesson().set_progress(share)

    def end_task(self, data: Any) -> None:
        """Keep what was trained. If this fails, the model is as it was before `begin_task`."""
        lesson, images = self._require_lesson(), load_images(data)
        lesson.check_same_classes(images)
        self.lesson = None
        lesson.finish(images)
        learned = repr((lesson.task.name, lesson.task.class_names)).encode()
        self.archive.record("learn", learned + serialise(self.method.snapshot().task_tensors[-1]), lesson.before)

    def cancel_task(self) -> None:
        """Go back to how the model was before `begin_task`."""
        if self.lesson is not None:
            self.lesson.cancel()
            self.lesson = None

    def print_trainable_parameters(self) -> None:
        trainable = sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)
        total = sum(parameter.numel() for parameter in self.parameters())
        note = "" if self.lesson is not None else " (a task's parameters exist from begin_task to end_task)"
        share = 100 * trainable / total
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {share:.4f}{note}")

    # Looking after it

    def rename_class(self, name: str, new_name: str) -> None:
        """If `new_name` is another class of this model, the two become one."""
        self._relabel(name, clean_name(new_name))

    def retire_class(self, name: str) -> None:
        """Never answer `name` again. If it is taught again later, it starts afresh."""
        self._relabel(name, RETIRED)

    def undo_task(self) -> None:
        """Go back to before the last task, but keep what has been renamed or retired since."""
        self._require_idle("undo")
        if not self.task_names:
            raise ValueError("This model has no task to undo.")
        if (earlier := self.archive.before_last_task()) is None:
            raise ValueError(f"{self.task_names[-1]} cannot be undone: a model keeps only one step back, now used.")
        self.method.restore(earlier)
        self.archive.record("undo", b"", None)

    def _relabel(self, name: str, new_name: str) -> None:
        self._require_idle("change a class")
        name = clean_name(name)
        refuse_unknown("class", [name], self.class_names)
        others = [other for other in self.class_names if other != name]
        if new_name != RETIRED:
            refuse_lookalikes([*others, new_name])
        elif not others:
            raise ValueError(f"{name!r} is the model's only class, so it cannot be retired.")
        self.archive.fetch_memory()
        earlier, change = self.archive.before_last_task(), (name, new_name, self.method, self.statistics)
        earlier = relabelled(earlier, *change) if earlier else None
        self.method.restore(relabelled(self.method.snapshot(), *change))
        self.archive.record("retire" if new_name == RETIRED else "rename", repr((name, new_name)).encode(), earlier)

    # Saving and loading

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Save to a new or empty folder, or to this model's own. Of several processes, only the main one writes."""
        self._require_idle("save")
        if is_main_process():
            folder.write_folder(Path(save_directory).expanduser(), self.archive.bundle())

    def push_to_hub(
        self, repo_id: str, *, private: bool | None = None, token: hub.Token = None, commit_message: str | None = None
    ) -> str | None:
        """Upload what is new in one commit, and return its URL. Of several processes, only the main one does."""
        self._require_idle("push")
        if not is_main_process():
            return None
        return hub.push(self.archive.bundle(), repo_id, private=private, token=token, message=commit_message)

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
        config = method_named(saved.manifest.method).config_class.from_dict(saved.manifest.config)
        model = cls(_build_method(base, config), saved.manifest.preprocessing)
        try:
            model.archive.load(saved)
        except FileNotFoundError:
            if hub.open_model(path_or_repo, revision, token).manifest == saved.manifest:
                raise
            return cls.from_pretrained(base, path_or_repo, revision=revision, token=token)  # a save came in between
        return model

    def _require_idle(self, action: str) -> None:
        if self.lesson is not None:
            raise RuntimeError(
                f"The task {self.lesson.task.name!r} is open. Call end_task or cancel_task, then {action}."
            )

    def _require_lesson(self) -> Lesson:
        if self.lesson is None:
            raise RuntimeError("No task is open. Call begin_task first.")
        return self.lesson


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
    """Wrap a ViT, Dinov2 or CLIP model, which stays unchanged. `processor` defaults to the model's own."""
    method = _build_method(model, config)
    backbone = method.backbone
    processor = load_processor(backbone.name, backbone.revision) if processor is None else processor
    if method.reads_text:
        backbone.text.set_tokenizer(load_tokenizer(processor, backbone.name, backbone.revision))
    preprocessing = Preprocessing.from_processor(processor, config.image_size, config.center_crop)
    if preprocessing.size < backbone.image.patch_size:
        raise ValueError(f"image_size must be at least {backbone.image.patch_size}, the size of one patch.")
    method.config.image_size = preprocessing.size
    return ContinualModel(method, preprocessing)


def _build_method(base: nn.Module, config: MethodConfig) -> Method[Any]:
    method_class = method_for(config).method_class
    config = replace(config)  # our own copy, checked again, in which defaults get resolved
    return method_class(config, Backbone(base, reads_text=method_class.reads_text))


def _listed(images: Any) -> list[ImageSource]:
    is_one_array = isinstance(images, np.ndarray) and images.ndim < 4
    if is_one_array or isinstance(images, str | os.PathLike | Image.Image):
        raise TypeError("Pass a list of images, even for one: [image].")
    return list(images)
