"""Packages that only some features need."""

from importlib.util import find_spec


def require_extra(extra: str, module: str, needed_by: str) -> None:
    if not find_spec(module):
        raise ModuleNotFoundError(f"{needed_by} need {module}. Install this package's [{extra}] extra.")
