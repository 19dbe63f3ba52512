"""`pipeline`: a model behind the interface of transformers' pipelines."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..backbones.records import Token
from ..model import AutoContinualModel, ContinualModel
from ..utils.devices import available_device

if TYPE_CHECKING:
    from .pipeline_class import ContinualPipeline


def pipeline(
    path_or_model: str | Path | ContinualModel,
    *,
    device: int | str | torch.device | None = None,
    revision: str | None = None,
    token: Token = None,
    **options: Any,
) -> "ContinualPipeline":
    """A transformers `ImageClassificationPipeline` that gives exactly the answers of `model.predict`.

    Call it with one image, a list of them, or a generator or torch `Dataset`, which it reads a batch at a time.

    Args:
        path_or_model: A saved model's folder or Hub repository, or a model. The pipeline follows its later changes.
        device: Such as "cpu", "cuda:1" or a GPU's number. By default a model stays where it is, and one that is loaded
            here goes to the GPU, if there is one.
        revision: Of a Hub repository.
        token: For a private Hub repository.
        options: Defaults for `predict`'s `top_k` (here 5), `threshold`, `batch_size`, `classes` and `precision`.
            Each call can give its own. transformers' `function_to_apply`, `timeout` and `num_workers` are taken too.

    Returns:
        The pipeline. Its `model` is the `ContinualModel`.

    Raises:
        FileNotFoundError: If there is no saved model in that place.
        TypeError: If `path_or_model` is another kind of model.
        ValueError: If an option is unknown, or there is no such device.

    Example:
        ```python
        classify = pipeline("wildlife", top_k=2)
        classify("heron.jpg")
        # [{"label": "heron", "score": 0.94}, {"label": "egret", "score": 0.05}]
        ```
    """
    from .pipeline_class import ContinualPipeline  # transformers' pipelines take seconds to import

    device = "cpu" if device == -1 else device  # transformers' number for it
    device = None if device is None else available_device(device)
    if isinstance(path_or_model, ContinualModel):
        return ContinualPipeline(path_or_model, path_or_model.device if device is None else device, **options)
    if not isinstance(path_or_model, str | os.PathLike):
        raise TypeError(f"Pass a saved model's place or a ContinualModel, not a {type(path_or_model).__name__}.")
    model = AutoContinualModel.from_pretrained(path_or_model, revision=revision, token=token)
    return ContinualPipeline(model, device, **options)
