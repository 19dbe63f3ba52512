"""Teach a frozen ViT or CLIP new classes, task after task, without keeping old images."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import *  # noqa: F403

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    """The public names load on first use: torch takes seconds to import, and `--help` must not wait for it."""
    if name == "ExportedModel":  # which never needs torch
        return import_module(".serving.exported", __name__).ExportedModel
    if name == "__all__":
        return [public for public in vars(import_module(".api", __name__)) if not public.startswith("_")]
    if not (name.startswith("_") or find_spec(f"{__name__}.{name}")) and name in __getattr__("__all__"):
        return getattr(import_module(".api", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]
