"""The model that a command creates or adds to."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from ..backbones.loading import load_base
from ..methods import DEFAULT_METHOD
from ..methods.registry import method_for, method_named
from ..model import AutoContinualModel, ContinualModel, get_continual_model
from ..storage.folder import locked, open_folder
from ..training.accelerators import default_accelerator
from ..utils.devices import available_device, described
from ..utils.settings import checked


def accelerator_for(options: Namespace, **settings: Any) -> Accelerator:
    """On the device that the command was given, or else the best one."""
    if options.device is None:
        return default_accelerator(**settings)
    device = available_device(options.device)
    if device.type == "cpu":
        return Accelerator(cpu=True, **settings)
    if "WORLD_SIZE" in os.environ:
        raise ValueError("With several processes, each takes a device of its own. Leave out --device.")
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)  # Accelerate has no argument for it
    return Accelerator(**settings)


def opened_model(options: Namespace) -> ContinualModel:
    """The command's saved model, on the device that it should use."""
    return loaded(options.model, options.base, accelerator_for(options).device if "device" in options else None)


def loaded(place: str | Path, base: str | None, device: torch.device | None = None) -> ContinualModel:
    """A base that is given has its weights checked, so this also finds one that has moved."""
    if base:
        return ContinualModel.from_pretrained(load_base(base), place, device=device)
    return AutoContinualModel.from_pretrained(place, device=device)


def name_device(model: ContinualModel) -> None:
    """Once the input has proved usable, so that a mistake still gets one line."""
    print(f"device: {described(model.device)}", file=sys.stderr)


@contextmanager
def changed_model(options: Namespace) -> Iterator[ContinualModel]:
    """The folder's model, which is saved if the block changes it. The folder is locked meanwhile."""
    folder = Path(options.model).expanduser()
    open_folder(folder)  # a mistyped name must not become a folder
    with locked(folder):
        model = opened_model(options)
        history = model.state.history
        yield model
        if model.state.history != history:
            model.save_pretrained(folder)


def _method_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in ("base", "method")}


def new_model(settings: dict[str, Any]) -> ContinualModel:
    method = method_named(settings.get("method", DEFAULT_METHOD))
    config = method.config_class.from_dict(_method_settings(settings))
    base = load_base(checked("base", settings.get("base", method.method_class.default_base), str))
    return get_continual_model(base, config)


def saved_model(folder: Path, settings: dict[str, Any]) -> ContinualModel:
    """The folder's model. Settings that shaped it may be repeated, but not changed."""
    model = loaded(folder, checked("base", settings.get("base", ""), str))
    config = model.config
    method = method_for(model.config).name
    if settings.get("method", method) != method:
        raise ValueError(f"{folder} was created with the method {method}, which cannot change.")
    given = _method_settings(settings)
    wanted = config.from_dict(config.to_dict() | given)
    for name in given:  # the config itself refuses what cannot change
        old = getattr(config, name)
        is_merged = name in config.adjustable and isinstance(old, dict)
        setattr(config, name, old | getattr(wanted, name) if is_merged else getattr(wanted, name))
    return model
