"""Asking the model about images."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..data.images.inputs import ImageSource
from ..data.names import clean_name
from ..data.passes import pixel_batches, pixel_values
from ..data.sources.folders import folder_of, sources_in
from ..learning.active_task import sum_losses
from ..predicting.predictor import Predictor
from ..state.acceptance import STALE
from ..state.task import ids_of
from ..utils.devices import Precision, predicting_in, quickest_batch_size
from ..utils.settings import Count, Fraction, checked, refuse_unknown
from ..utils.tensors import Tensors
from .core import ModelCore

logger = logging.getLogger(__name__)

Images = Sequence[ImageSource] | str | os.PathLike[str]  # a list, or a folder


class Prediction(TypedDict):
    """One class for one image, as a plain dictionary.

    Attributes:
        label: The class, or None if the model does not stand by it.
        score: Its softmax, from 0 to 1.
        candidate: Only where `label` is None: the class that was withheld.

    Example:
        ```python
        (best,) = model.predict(["heron.jpg"])[0]
        print(best["label"] or f"perhaps {best['candidate']}")
        ```
    """

    label: str | None
    score: float
    candidate: NotRequired[str]


@dataclass
class ContinualOutput:
    """What calling the model returns.

    Attributes:
        logits: [images, classes], in the order of `class_names`.
        loss: Only if labels were given.
        losses: The named parts of `loss`.

    Example:
        ```python
        model(pixel_values, labels).loss.backward()
        ```
    """

    logits: Tensor
    loss: Tensor | None = None
    losses: Tensors | None = None


class Predicting(ModelCore):
    @torch.no_grad()
    def predict(
        self,
        images: Images,
        top_k: int = 1,
        threshold: float | None = None,
        batch_size: int | None = None,
        *,
        classes: Sequence[str] | None = None,
        precision: Precision = "fp32",
    ) -> list[list[Prediction]]:
        """Name the class of each image.

        Args:
            images: Paths of images or clips, PIL images, uint8 arrays in RGB (OpenCV's are BGR), bytes, base64 text or
                open files. Or a folder, whose images are taken in the order of their paths.
            top_k: How many classes to give for each image.
            threshold: A class with a lower score gets no label. By default, the one that `calibrate` chose, if any.
                A calibrated model also withholds the labels of an image that is far from all classes, unless this is 0.
            batch_size: By default 16 on a CPU, and 64 on a GPU. It does not change the answers.
            classes: Answer among these alone. Their scores then sum to 1.
            precision: Of the backbone: "fp32", "bf16", "fp16", or "auto" for the quickest that the device has.

        Returns:
            For each image, its `top_k` classes, best first.

        Raises:
            UnreadableImageError: If an image is missing or damaged.
            ValueError: If the model has no classes yet, or `classes` names one that it lacks.

        Example:
            ```python
            model.predict(["heron.jpg"], top_k=2)
            # [[{"label": "heron", "score": 0.94}, {"label": "egret", "score": 0.05}]]
            ```
        """
        top_k = checked("top_k", top_k, Count)
        threshold = checked("threshold", threshold, Fraction | None)
        predictor = self.predictor  # the same for all batches, whatever another thread does to the model
        names = predictor.state.class_names if classes is None else known_classes(classes, predictor.state.class_names)
        ids = None if classes is None else ids_of(names, predictor.state.class_names).to(self.device)
        least_score, furthest = _limits(predictor, threshold)
        predictions: list[list[Prediction]] = []
        for batch in pixel_batches(self.preprocessing, listed(images), self._batch_size(batch_size), self.device):
            with predicting_in(precision, self.device):
                logits, distances, _ = predictor.answer(batch)
            logits = logits if ids is None else logits[:, ids]
            scores, places = logits.float().softmax(dim=1).topk(min(top_k, len(names)))
            for row in zip(scores.tolist(), places.tolist(), (distances <= furthest).tolist(), strict=True):
                own_scores, own_places, is_near = row
                ranked = zip(own_scores, own_places, strict=True)
                predictions.append([_prediction(names[i], p, is_near and p >= least_score) for p, i in ranked])
        return predictions

    @torch.no_grad()
    def embed(self, images: Images, batch_size: int | None = None, *, precision: Precision = "fp32") -> Tensor:
        """The features by which the model tells images apart, for searching, clustering or a classifier of your own.

        They change whenever a task adapts the model, so compare only those from one state of it.

        Args:
            images: As for `predict`.
            batch_size: As for `predict`.
            precision: As for `predict`.

        Returns:
            Float32 [images, size] on the CPU. Each row has length 1, so a product of two is their cosine.

        Raises:
            UnreadableImageError: If an image is missing or damaged.

        Example:
            ```python
            features = model.embed(["heron.jpg", "egret.jpg"])
            similarity = features[0] @ features[1]
            ```
        """
        predictor = self.predictor
        features = [torch.empty(0, predictor.method.backbone.image.feature_size)]
        for batch in pixel_batches(self.preprocessing, listed(images), self._batch_size(batch_size), self.device):
            with predicting_in(precision, self.device):
                features.append(F.normalize(predictor.queries(batch).float()).cpu())
        return torch.cat(features)

    def preprocess(self, images: Images) -> Tensor:
        """Turn images into what the model takes when it is called.

        Args:
            images: As for `predict`.

        Returns:
            Float32 [images, 3, size, size] on the CPU, or with a clip among them [images, frames, 3, size, size].

        Raises:
            UnreadableImageError: If an image is missing or damaged.

        Example:
            ```python
            logits = model(model.preprocess(["heron.jpg"])).logits
            ```
        """
        return pixel_values(self.preprocessing, listed(images))

    def forward(self, pixel_values: Tensor, labels: Tensor | None = None) -> ContinualOutput:
        """Logits, and a loss. Between `begin_task` and `end_task`, only the open task's classes compete.

        Args:
            pixel_values: From `preprocess`.
            labels: Each image's place in `class_names`.

        Returns:
            The logits, and with `labels` the loss.

        Raises:
            ValueError: If `pixel_values` has another shape, or a label is not of the open task.

        Example:
            ```python
            output = model(model.preprocess(["heron.jpg"]), torch.tensor([0]))
            ```
        """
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
            own_logits, losses = active.own_loop_step(pixel_values, own_labels)
            logits = active.among_all_classes(own_logits)
        else:
            logits = self.classify(pixel_values)["logits"]
            losses = {} if labels is None else {"classification": F.cross_entropy(logits, labels.to(self.device))}
        return ContinualOutput(logits) if labels is None else ContinualOutput(logits, sum_losses(losses), losses)

    def classify(self, pixel_values: Tensor) -> Tensors:
        """The "logits", and those of the method's partial classifiers, from the finished tasks."""
        return self.predictor.classify(pixel_values)

    def _batch_size(self, given: int | None) -> int:
        return quickest_batch_size(self.device) if given is None else checked("batch_size", given, Count)


def is_one_image(images: Any) -> bool:
    is_array = isinstance(images, np.ndarray) and images.ndim < 4
    is_file = isinstance(images, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(images, "read")
    return is_array or is_file or isinstance(images, Image.Image)


def listed(images: Any) -> list[ImageSource]:
    if folder_of(images):
        return sources_in([images])
    if is_one_image(images):
        raise TypeError("Pass a list of images, even for one: [image].")
    return list(images)


def known_classes(classes: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """A user's choice among the model's `class_names`, checked."""
    if isinstance(classes, str):
        raise TypeError("classes must be a list of class names.")
    names = list(dict.fromkeys(clean_name(str(name)) for name in classes))
    if not names:
        raise ValueError("classes must name at least one class.")
    refuse_unknown("class", names, dict.fromkeys(class_names))
    return names


def _limits(predictor: Predictor, threshold: float | None) -> tuple[float, float]:
    """The least score and the furthest distance that get a label."""
    acceptance = predictor.acceptance
    if acceptance is None or threshold == 0:
        return threshold or 0, torch.inf
    if predictor.is_stale:
        _say_stale(predictor.state.history)
    return threshold or acceptance.score, acceptance.distance


@lru_cache(maxsize=1)
def _say_stale(history: tuple[str, ...]) -> None:
    """Once for a state of the model, and not for every request that it serves."""
    logger.warning(STALE)


def _prediction(name: str, score: float, is_accepted: bool) -> Prediction:
    return {"label": name, "score": score} if is_accepted else {"label": None, "score": score, "candidate": name}
