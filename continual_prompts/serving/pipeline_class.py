"""transformers' image classification pipeline, with `predict` in place of its three steps."""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset
from transformers import ImageClassificationPipeline

from ..model import ContinualModel, Prediction
from ..model.predicting import is_one_image
from ..utils.devices import quickest_batch_size
from ..utils.settings import Count, checked, refuse_unknown

TOP_K = 5  # transformers' default
_OPTIONS = ("top_k", "threshold", "batch_size", "classes", "precision")


class ContinualPipeline(ImageClassificationPipeline):
    """Made by `pipeline`."""

    model: ContinualModel

    def __init__(self, model: ContinualModel, device: int | torch.device | None, **options: Any) -> None:
        self.defaults = {"top_k": TOP_K} | _given(options)
        super().__init__(model=model, task="image-classification", device=device)

    def __call__(self, inputs: Any = None, *, images: Any = None, **options: Any) -> Any:
        """One image gives its classes, a list gives a list of those, and a generator or a `Dataset` an iterator."""
        inputs = inputs if images is None else images
        if inputs is None:
            raise ValueError("Pass an image, or a list of images.")
        options = self.defaults | _given(options)
        if isinstance(inputs, list | tuple) or (isinstance(inputs, np.ndarray) and inputs.ndim == 4):
            return self.model.predict(list(inputs), **options)
        if isinstance(inputs, Dataset) and isinstance(inputs, Sized) and not isinstance(inputs, IterableDataset):
            return self._stream((inputs[index] for index in range(len(inputs))), options)
        if isinstance(inputs, Dataset | Iterable) and not (is_one_image(inputs) or isinstance(inputs, dict)):
            return self._stream(iter(inputs), options)
        return self.model.predict([inputs], **options)[0]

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
            yield from self.model.predict(batch, **options)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """As in transformers, None stands for the default."""
    refuse_unknown("pipeline option", options, _OPTIONS)
    return {name: value for name, value in options.items() if value is not None}
