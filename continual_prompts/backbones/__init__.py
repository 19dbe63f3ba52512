"""The frozen base model. No other package knows transformers' internals."""

from .attention import Prefix
from .backbone import Backbone
from .identity import BaseIdentity

__all__ = ["Backbone", "BaseIdentity", "Prefix"]
