"""The frozen base model. No other package knows transformers' internals."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .records import BaseIdentity

if TYPE_CHECKING:
    from .backbone import Backbone
    from .prompts import Prefix, PromptTokens

__all__ = ["Backbone", "BaseIdentity", "Prefix", "PromptTokens"]

_MODULES = {"Backbone": ".backbone", "Prefix": ".prompts", "PromptTokens": ".prompts"}


def __getattr__(name: str) -> Any:
    """The names that need torch load on first use, so that a saved model's description can be read without it."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
