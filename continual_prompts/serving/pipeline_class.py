"""transformers' image classification pipeline, with `predict` in place of its three steps."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from transformers import ImageClassificationPipeline

from ..data.images.inputs import is_one_image, plain_source
from ..model import ContinualModel
from ..predicting.outputs import Prediction
from ..utils.devices import predicting_in, quickest_batch_size
from ..utils.settings import Count, checked, refuse_unknown

TOP_K = 5  # transformers' default
_OPTIONS = ("top_k", "threshold", "batch_size", "classes", "precision", "function_to_apply")
_NEEDLESS = ("timeout", "num_workers")  # transformers' own: we fetch no URLs, and decode on all cores in any case


class ContinualPipeline(ImageClassificationPipeline):
    """Made by `pipeline`."""

    def __init__(self, model: ContinualModel, device: int | torch.device | None, **options: Any) -> None:
        self.defaults = {"top_k": TOP_K} | _given(options)
        super().__init__(model=model, task="image-classification", device=device)

    @property
    def model(self) -> ContinualModel:
        """With today's classes in its config, where transformers' users look for them."""
        model = self._model
        vars(model.config).update(id2label=model.id2label, label2id=model.label2id, num_labels=len(model.class_names))
        return model

    @model.setter
    def model(self, model: ContinualModel) -> None:
        self._model = model

    def __call__(self, inputs: Any = None, *, images: Any = None, **options: Any) -> Any:
        """One image gives its classes, a list gives a list of those, and a generator or a `Dataset` an iterator."""
        inputs = inputs if images is None else images
        if inputs is None:
            raise ValueError("Pass an image, or a list of images.")
        options = self.defaults | _given(options)
        if isinstance(inputs, list | tuple) or (isinstance(inputs, np.ndarray | torch.Tensor) and inputs.ndim == 4):
            return self._predict(inputs, **options)
        if isinstance(inputs, Dataset) and isinstance(inputs, Sized) and not isinstance(inputs, IterableDataset):
            return self._stream((inputs[index] for index in range(len(inputs))), options)
        if isinstance(inputs, Dataset | Iterable) and not (
            is_one_image(inputs) or isinstance(inputs, dict | torch.Tensor)
        ):
            return self._stream(iter(inputs), options)
        return self._predict([inputs], **options)[0]

    def preprocess(self, image: Any) -> dict[str, torch.Tensor]:
        return {"pixel_values": self.model.preprocess([image])}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.model.class_names)} classes, on {self.model.device})"

    def check_model_type(self, supported_models: Any) -> None:
        """Ours is on none of transformers' lists."""

    def push_to_hub(self, repo_id: str, **options: Any) -> str | None:
        """The model's own, which refuses what transformers' would overwrite."""
        return self.model.push_to_hub(repo_id, **options)

    def _stream(self, images: Iterator[Any], options: dict[str, Any]) -> Iterator[list[Prediction]]:
        batch_size = checked("batch_size", options.get("batch_size", quickest_batch_size(self.model.device)), Count)
        while batch := list(islice(images, batch_size)):
            yield from self._predict(batch, **options)

    @torch.no_grad()
    def _predict(self, images: Any, function_to_apply: str = "softmax", **options: Any) -> list[list[Prediction]]:
        """Labels are withheld by the softmax, whichever score is shown."""
        name = str(getattr(function_to_apply, "value", function_to_apply)).lower()
        function = checked("function_to_apply", name, Literal["softmax", "sigmoid", "none", "default"])
        model = self._model
        images = [_as_array(image) if isinstance(image, torch.Tensor) else image for image in images]
        if function in ("softmax", "default"):
            return model.predict(images, **options)
        images = list(map(plain_source, images))  # an open file is read only once
        answers = model.predict(images, **options)
        ids = model.label2id
        for image, classes in zip(images, answers, strict=True):
            with predicting_in(options.get("precision", "fp32"), model.device):
                (logits,) = model.predictor.answer(model.preprocess([image]).to(model.device)).logits.float()
            scores = (logits.sigmoid() if function == "sigmoid" else logits).tolist()
            for one in classes:
                one["score"] = scores[ids[one["label"] or one["candidate"]]]
        return answers


def _as_array(image: torch.Tensor) -> np.ndarray:
    """As in transformers, the channels may come first or last."""
    return (image.movedim(0, -1) if image.ndim == 3 and len(image) in (1, 3) else image).numpy(force=True)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, None stands for the default."""
    refuse_unknown("pipeline option", options, _OPTIONS + _NEEDLESS)
    return {name: value for name, value in options.items() if value is not None and name in _OPTIONS}
