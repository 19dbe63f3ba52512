"""TOML files that people write by hand."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from .sources.lists import read_text


def read_toml(path: str | Path) -> dict[str, Any]:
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
