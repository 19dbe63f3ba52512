"""The model that a command creates or adds to."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..backbones.identity import load_base
from ..methods import DEFAULT_METHOD
from ..methods.registry import method_for, method_named
from ..model import AutoContinualModel, ContinualModel, get_continual_model
from ..training.trainer import default_accelerator
from ..utils.settings import checked, refuse_unknown


def opened_model(options: Namespace) -> ContinualModel:
    """The command's saved model, on the device that it should use."""
    return AutoContinualModel.from_pretrained(options.model).to(default_accelerator().device)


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
