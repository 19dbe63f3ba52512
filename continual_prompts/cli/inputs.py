"""The data and the settings that a command is given."""

import tomllib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data.labelled import LabelledImages
from ..data.listing import Listing, list_images
from ..data.lists import read_text
from ..data.preprocessing import Preprocessing
from ..data.sources import check_images

_FLAGS = ("base", "method", "image_size", "epochs", "seed")


def list_data(options: Namespace, data: str, split: str | Sequence[str]) -> Listing:
    return list_images(data, split, options.image_column, options.label_column, options.image_folder)


def read_data(
    options: Namespace, data: str, split: str | Sequence[str], preprocessing: Preprocessing | None = None
) -> LabelledImages:
    return check_images(list_data(options, data, split), options.skip_unreadable, preprocessing)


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
