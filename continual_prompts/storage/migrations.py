"""From the JSON of each older format to that of the next. Tensor files are never rewritten to open a model."""

from collections.abc import Callable
from typing import Any


def _from_format_1(values: dict[str, Any]) -> None:
    values["preprocessing"] |= {
        "keep_long_edge": False,
        "reduced_edge": None,
        "colour_profiles": False,
        "declared_depth": False,
        "pixel_range": None,
    }
    values["statistics"] = [None] * len(values["tasks"])
    if values["undo"]:
        values["undo"]["statistics"] = values["statistics"][:-1]
    values["setting_checksums"] = {}


def _from_format_2(values: dict[str, Any]) -> None:
    """The other fields that format 3 added have defaults."""
    values["preprocessing"] |= {"judges_alpha": False, "bgr": False}


_MIGRATIONS: dict[int, Callable[[dict[str, Any]], None]] = {1: _from_format_1, 2: _from_format_2}

FORMAT_VERSION = 1 + len(_MIGRATIONS)


def migrate(values: dict[str, Any]) -> None:
    """Give `values` today's fields. Its `format_version` still tells how it was saved."""
    try:
        for version in range(values["format_version"], FORMAT_VERSION):
            _MIGRATIONS[version](values)
    except (KeyError, TypeError) as error:
        raise ValueError(f"It is no model of format {values['format_version']}: {error!r}.") from None
