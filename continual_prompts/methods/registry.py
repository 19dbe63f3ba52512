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
    """Make a `Method` known, by decorating its class.

    A saved model never imports code, so the module that registers a method must be imported before such a model loads.

    Args:
        name: What saved models, `--method` and benchmark recipes call the method.
        config_class: The method's own dataclass of settings. `get_continual_model` picks the method by it.

    Returns:
        The decorator, which returns the class unchanged.

    Raises:
        ValueError: If another method has this name or this config class.

    Example:
        >>> @dataclass(kw_only=True)
        ... class MyConfig(MethodConfig):
        ...     rows: int = 8
        >>> @register_method("mine", MyConfig)
        ... class MyMethod(Method): ...
    """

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
