"""Methods by name."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..backbones.backbone import Backbone
from ..backbones.lora import has_adapter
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


def build_method(config: MethodConfig, backbone: Backbone) -> Method[Any]:
    """The method that `config` chooses, with a resolved config of its own."""
    method_class = method_for(config).method_class
    if method_class.prompts_images:
        backbone.require_layers("This method", 'Use the method simplecil with classifier="gaussian", or ranpac.')
    config = config.resolved(backbone)
    config.check_base(backbone)
    if config.patch_features:
        backbone.require_layers("patch_features", "Leave it out.")
    if config.patch_features and not method_class.takes_patch_features:
        raise ValueError(f"The method {method_for(config).name} cannot read patch_features. Leave it out.")
    if config.lora_rank:
        backbone.require_layers("A LoRA", "Set lora_rank=0.")
    if config.lora_rank and has_adapter(backbone.image):
        raise ValueError("The base model has an adapter already. Call its merge_and_unload(), or set lora_rank=0.")
    if config.adapt_every_task and not (config.lora_rank or method_class.prompts_images):
        raise ValueError("adapt_every_task needs something that can change the features. Set lora_rank=8.")
    if config.glance_size:
        _check_glance(config, method_class, backbone)
    return method_class(config, backbone)


def _check_glance(config: MethodConfig, method_class: type[Method[Any]], backbone: Backbone) -> None:
    if not (config.adapt_every_task and method_class.takes_patch_features):
        raise ValueError("glance_size needs the method lora or rainbow, with adapt_every_task. Leave it out.")
    patch = backbone.image.patch_size
    if not patch <= (config.glance_size or 0) < (config.image_size or 0):
        raise ValueError(
            f"glance_size must be 0, or at least {patch} and under the image_size of {config.image_size}, "
            f"not {config.glance_size}."
        )
