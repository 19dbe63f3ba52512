"""The continual learning methods. Importing a method's module registers it."""

from . import baselines, continual_lora, protps, rainbow

DEFAULT_METHOD = "rainbow"
