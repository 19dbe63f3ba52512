"""The whole model, and the ways to get one."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import nn

from ..backbones import Backbone
from ..backbones.loading import load_again, load_processor, load_tokenizer
from ..data.images.preprocessing import Preprocessing
from ..methods.base import Method
from ..methods.config import Classifier, MethodConfig
from ..methods.registry import method_for, method_named
from ..predicting.predictor import empty_state
from ..storage import hub
from ..storage.state_files import load_state, saved_tokenizer
from ..utils.devices import available_device
from .own_loop import OwnLoop
from .predicting import Predicting
from .saving import Saving
from .upkeep import Upkeep


class ContinualModel(Predicting, OwnLoop, Upkeep, Saving):
    """A frozen base model, and all that it has been taught. It is a `torch.nn.Module`.

    Get a new one from `get_continual_model`, and a saved one from `AutoContinualModel.from_pretrained`.

    Example:
        ```python
        model = get_continual_model(AutoModel.from_pretrained("facebook/dinov2-small"), RainbowPromptConfig())
        ContinualTrainer(model).train_task("photos/spring")
        print(model.predict(["heron.jpg"]))
        ```
    """

    @classmethod
    def from_pretrained(
        cls,
        base: nn.Module,
        path_or_repo: str | Path,
        *,
        revision: str | None = None,
        token: hub.Token = None,
        device: str | torch.device | None = None,
    ) -> Self:
        """Load a saved model onto a base that you already have.

        Args:
            base: It must have the weights that the model learned on.
            path_or_repo: A folder, or a repository on the Hub.
            revision: The repository's branch, tag or commit.
            token: For a private repository.
            device: Such as "cuda". By default, the one that `base` is on.

        Returns:
            The model.

        Raises:
            FileNotFoundError: If there is no saved model in that place.
            ValueError: If its files are damaged, `base` has other weights, or there is no such device.

        Example:
            ```python
            model = ContinualModel.from_pretrained(base, "wildlife")
            ```
        """
        device = None if device is None else available_device(device)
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
            return cls.from_pretrained(base, path_or_repo, device=device)
        model = cls(method.with_state(state), manifest.preprocessing)
        if manifest.measurement:
            model.measurements = {state.history: manifest.measurement}
        return model if device is None else model.to(device)


class AutoContinualModel:
    """Loads a saved model together with its base.

    Example:
        ```python
        model = AutoContinualModel.from_pretrained("wildlife")
        ```
    """

    @staticmethod
    def from_pretrained(
        path_or_repo: str | Path,
        *,
        revision: str | None = None,
        token: hub.Token = None,
        device: str | torch.device | None = None,
    ) -> ContinualModel:
        """Load a saved model, and the base that it names.

        Args:
            path_or_repo: A folder, or a repository on the Hub.
            revision: The repository's branch, tag or commit.
            token: For a private repository or base.
            device: Such as "cuda". By default the CPU, from where a `ContinualTrainer` moves it to its own device.

        Returns:
            The model.

        Raises:
            FileNotFoundError: If there is no saved model in that place.
            ValueError: If its files are damaged, its base has no name to load it by, or there is no such device.

        Example:
            ```python
            model = AutoContinualModel.from_pretrained("me/wildlife", device="cuda")
            ```
        """
        manifest = hub.open_model(path_or_repo, revision, token).manifest
        method_named(manifest.method)  # fail before the base is downloaded
        base = load_again(manifest.base, token)
        return ContinualModel.from_pretrained(base, path_or_repo, revision=revision, token=token, device=device)


def get_continual_model(
    model: nn.Module, config: MethodConfig, processor: Any = None, *, token: hub.Token = None
) -> ContinualModel:
    """Make a model that knows no classes yet.

    Args:
        model: An image encoder of transformers, such as DINOv2, ViT, CLIP or SigLIP. It stays unchanged.
        config: Chooses the method and its settings, such as `RainbowPromptConfig()`.
        processor: Says how images are resized and normalised. By default, the one that was published with `model`.
        token: For a private base, whose processor and tokenizer are then loaded with it.

    Returns:
        The model, on the device that `model` is on.

    Raises:
        ValueError: If the method, the processor or the image size does not suit the encoder, or some of its weights
            were newly initialised.

    Example:
        ```python
        base = AutoModel.from_pretrained("facebook/dinov2-small")
        model = get_continual_model(base, RainbowPromptConfig(image_size=112))
        ```
    """
    method = _build_method(model, config)
    backbone = method.backbone
    backbone.pin_origin(token)
    processor = load_processor(backbone.name, backbone.revision, token) if processor is None else processor
    if method.reads_text:
        backbone.text.set_tokenizer(load_tokenizer(processor, backbone.name, backbone.revision, token))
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
