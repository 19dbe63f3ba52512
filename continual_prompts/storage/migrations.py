"""From the JSON of each older format to that of the next. Tensor files are never rewritten to open a model.

To rename a setting, or one of its values, add a migration that renames it in the JSON.
"""

from typing import Any


def _from_format_1(values: dict[str, Any]) -> None:
    _add(values["preprocessing"], keep_long_edge=False, reduced_edge=None)
    _add(values["preprocessing"], colour_profiles=False, declared_depth=False, pixel_range=None)
    _add(values, statistics=[None] * len(values["tasks"]))
    if values["undo"]:
        _add(values["undo"], statistics=values["statistics"][:-1])


def _from_format_2(values: dict[str, Any]) -> None:
    """The other fields that format 3 added have defaults."""
    _add(values["preprocessing"], judges_alpha=False, bgr=False, resizes_positions=False)
    _add(values["config"], patch_features=False, glance_size=0)


MIGRATIONS = [_from_format_1, _from_format_2]
FORMAT_VERSION = 1 + len(MIGRATIONS)


def migrate(values: dict[str, Any]) -> None:
    """Give `values` today's fields. Its `format_version` still tells how it was saved."""
    for migration in MIGRATIONS[values["format_version"] - 1 :]:
        migration(values)


def _add(table: dict[str, Any], **fields: Any) -> None:
    if present := table.keys() & fields:
        raise ValueError(f"It has {min(present)}, which its format_version cannot have.")
    table |= fields
