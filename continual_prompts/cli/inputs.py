"""The data and the settings that a command is given."""

import re
import tomllib
import unicodedata
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..data.images.preprocessing import Preprocessing
from ..data.labelled import LabelledImages
from ..data.loading import check_images
from ..data.sources.listing import Listing, list_images
from ..data.sources.lists import read_text

_FLAGS = ("base", "method", "image_size", "epochs", "seed")


def list_data(options: Namespace, data: str, split: str | Sequence[str]) -> Listing:
    return list_images(data, split, options.image_column, options.label_column, options.image_folder)


def read_data(
    options: Namespace, data: str, split: str | Sequence[str], preprocessing: Preprocessing | None = None
) -> LabelledImages:
    return check_images(list_data(options, data, split), options.skip_unreadable, preprocessing)


def read_toml(path: str) -> dict[str, Any]:
    text = read_text(Path(path).expanduser())
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(f"{path} has brackets that are nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(
            f"{path} is not TOML: {error}.{_about_odd_character(text, str(error))} Lines look like epochs = 4, "
            "learning_rate = 0.001 or base = 'C:\\models\\vit', with text in straight quotes."
        ) from None


def _about_odd_character(text: str, error: str) -> str:
    """Word processors and web pages put in spaces, quotes and dashes that only look like the plain ones."""
    lines = text.rstrip("\n").split("\n")
    place = re.search(r"at line (\d+), column (\d+)", error)
    number, column = map(int, place.groups()) if place else (len(lines), 1)
    line = lines[min(number, len(lines)) - 1]
    for character in line[column - 1 : column] + line:
        if not character.isascii() and not character.isalpha():
            name = unicodedata.name(character, "control character").lower()
            return f" Line {number} has U+{ord(character):04X} ({name}): delete it, or type the plain character."
    return ""


def read_settings(options: Namespace) -> dict[str, Any]:
    """The settings file's values, overridden by the flags."""
    settings = read_toml(options.config) if options.config else {}
    if getattr(options, "epochs", None) is not None:
        settings.pop("steps", None)
    return settings | {name: value for name in _FLAGS if (value := getattr(options, name, None)) is not None}
