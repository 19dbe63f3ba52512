"""The model that a command creates or adds to."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from ..backbones.loading import load_base
from ..methods import DEFAULT_METHOD
from ..methods.registry import method_for, method_named
from ..model import AutoContinualModel, ContinualModel, get_continual_model
from ..storage.folder import locked, open_folder
from ..training.trainer import default_accelerator
from ..utils.devices import available_device, described
from ..utils.settings import checked, refuse_unknown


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
    device = accelerator_for(options).device if "device" in options else None
    if options.base:
        return ContinualModel.from_pretrained(load_base(options.base), options.model, device=device)
    return AutoContinualModel.from_pretrained(options.model, device=device)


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
    if "base" in settings:  # its weights are checked, so this also finds a base that has moved
        model = ContinualModel.from_pretrained(load_base(checked("base", settings["base"], str)), folder)
    else:
        model = AutoContinualModel.from_pretrained(folder)
    config = model.config
    method = method_for(model.config).name
    if settings.get("method", method) != method:
        raise ValueError(f"{folder} was created with the method {method}, which cannot change.")
    refuse_unknown("setting", _method_settings(settings), config.field_names())
    wanted = replace(config, **_method_settings(settings))
    for name in _method_settings(settings):
        old = getattr(config, name)
        new = getattr(wanted, name)
        if name in config.adjustable:
            setattr(config, name, old | new if isinstance(old, dict) else new)
        elif new != old:
            raise ValueError(f"{folder} was created with {name} = {old!r}, which cannot change to {new!r}.")
    return model
