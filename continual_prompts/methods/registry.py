"""Methods by name."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..utils.settings import refuse_unknown
from .base import Method
from .config import MethodConfig

MethodClass = TypeVar("MethodClass", bound=type[Method[Any]])


class Registration(NamedTuple):
    name: str
    config_class: type[MethodConfig]
    method_class: type[Method[Any]]


METHODS: dict[str, Registration] = {}


def register_method(name: str, config_class: type[MethodConfig]) -> Callable[[MethodClass], MethodClass]:
    """A class decorator. It makes a `Method` known by its config, and by `name` in saved models and commands."""

    def register(method_class: MethodClass) -> MethodClass:
        if name in METHODS or any(known.config_class is config_class for known in METHODS.values()):
            raise ValueError(f"A method with the name {name!r} or the config {config_class.__name__} exists already.")
        METHODS[name] = Registration(name, config_class, method_class)
        return method_class

    return register


def method_named(name: str) -> Registration:
    refuse_unknown("method", [name], METHODS)
    return METHODS[name]


def method_for(config: MethodConfig) -> Registration:
    for registration in METHODS.values():
        if type(config) is registration.config_class:
            return registration
    configs = ", ".join(f"{registration.config_class.__name__}()" for registration in METHODS.values())
    raise TypeError(f"config must be one of {configs}, not {config!r:.80}.")
