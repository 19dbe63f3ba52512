"""The continual learning methods. Importing a method's module registers it."""

from . import protps, rainbow, rivals  # noqa: F401

DEFAULT_METHOD = "rainbow"
