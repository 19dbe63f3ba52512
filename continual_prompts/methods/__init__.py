"""The continual learning methods. Importing a method's module registers it."""

from . import baselines, protps, rainbow  # noqa: F401

DEFAULT_METHOD = "rainbow"
