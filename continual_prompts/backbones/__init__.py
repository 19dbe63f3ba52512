"""The frozen base model. No other package knows transformers' internals."""

from .backbone import Backbone
from .identity import BaseIdentity
from .prompts import Prefix, PromptTokens

__all__ = ["Backbone", "BaseIdentity", "Prefix", "PromptTokens"]
