"""The data and the settings that a command is given."""

import tomllib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data.labelled import LabelledImages
from ..data.lists import read_text
from ..data.sources import load_images

_FLAGS = ("base", "method", "image_size", "epochs", "seed")


def read_data(options: Namespace, data: str, split: str | Sequence[str]) -> LabelledImages:
    columns = {"image_column": options.image_column, "label_column": options.label_column}
    return load_images(data, split=split, skip_unreadable=options.skip_unreadable, **columns)


def read_toml(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(Path(path).expanduser()))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not TOML: {error}. Lines look like epochs = 4, learning_rate = 0.001 "
            "or base = 'C:\\models\\vit', with text in straight quotes."
        ) from None


def read_settings(options: Namespace) -> dict[str, Any]:
    """The settings file's values, overridden by the flags."""
    settings = read_toml(options.config) if options.config else {}
    if getattr(options, "epochs", None) is not None:
        settings.pop("steps", None)
    return settings | {name: value for name in _FLAGS if (value := getattr(options, name, None)) is not None}
