"""The data and the settings that a command is given."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from ..data.images.preprocessing import Preprocessing
from ..data.labelled import LabelledImages
from ..data.loading import check_images
from ..data.sources.listing import Listing, list_images
from ..data.toml import read_toml

_FLAGS = ("preset", "base", "method", "image_size", "epochs", "seed")


def list_data(options: Namespace, data: str, split: str | Sequence[str]) -> Listing:
    return list_images(data, split, options.image_column, options.label_column, options.image_folder)


def read_data(
    options: Namespace, data: str, split: str | Sequence[str], preprocessing: Preprocessing | None = None
) -> LabelledImages:
    return check_images(list_data(options, data, split), options.skip_unreadable, preprocessing)


def read_settings(options: Namespace) -> dict[str, Any]:
    """The settings file's values, overridden by the flags."""
    settings = read_toml(options.config) if options.config else {}
    if getattr(options, "epochs", None) is not None:
        settings.pop("steps", None)
    return settings | {name: value for name in _FLAGS if (value := getattr(options, name, None)) is not None}
