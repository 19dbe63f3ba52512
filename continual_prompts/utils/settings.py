"""Dataclasses that check their own fields, whether these come from Python, TOML or JSON."""

import dataclasses
import difflib
import os
from collections.abc import Collection, Mapping
from functools import cache
from numbers import Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic_core import core_schema

Count = Annotated[int, Field(ge=1, description="a whole number of at least 1")]
Index = Annotated[int, Field(ge=0, description="a whole number of at least 0")]
Positive = Annotated[float, Field(gt=0, description="a number above 0")]
Weight = Annotated[float, Field(ge=0, description="a number of at least 0")]
Fraction = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1")]

_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "left out"}
_type_hints: Any = cache(get_type_hints)


@dataclasses.dataclass(kw_only=True)
class Settings:
    """A standard dataclass, whose fields pydantic validates against their annotations."""

    __slots__ = ("__dict__", "__weakref__", "_adjustable")  # so that `_adjustable` is not among the fields' values

    def __post_init__(self) -> None:
        hints = _type_hints(type(self), include_extras=True)
        for name in self.field_names():
            setattr(self, name, checked(name, getattr(self, name), hints[name]))

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Like the constructor, but an unknown or missing name raises a `ValueError` that says which."""
        refuse_unknown("setting", values, cls.field_names())
        for field in dataclasses.fields(cls):
            is_required = field.default is field.default_factory is dataclasses.MISSING
            if is_required and field.name not in values:
                raise ValueError(f"{field.name} is missing.")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def fix(self, adjustable: Collection[str] = ()) -> None:
        """From now on, refuse to change any field but the `adjustable` ones. A copy is free again."""
        self._adjustable = adjustable

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(self, "_adjustable") and name in self.field_names():
            if name not in self._adjustable and value != getattr(self, name):
                raise ValueError(
                    f"{name} is {getattr(self, name)!r} in this model, and cannot change: its learning depends on it. "
                    "Set it when you create a model."
                )
            value = getattr(dataclasses.replace(self, **{name: value}), name)  # checked like the first value
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """As a field of other settings, a table goes through `from_dict`."""
        table = handler.generate_schema(Annotated[dict[str, Any], AfterValidator(cls.from_dict)])
        return core_schema.union_schema([core_schema.is_instance_schema(cls), table], mode="left_to_right")


def refuse_unknown(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(list(known)[:50])}."
            raise ValueError(f"There is no {kind} {name!r}. {advice}")


def checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a `ValueError` that names it."""
    value = _paths_as_text(value)
    try:
        (parsed,) = _adapter(hint).validate_python((value,))
        if not _is_reinterpreted(value, parsed):
            return parsed
    except ValidationError as error:
        for problem in error.errors():
            if problem["type"] == "value_error":  # of nested settings, which have named the field themselves
                raise problem["ctx"]["error"] from None
    raise ValueError(f"{name} must be {_describe(hint)}, not {value!r:.80}.")


@cache
def _adapter(hint: Any) -> TypeAdapter[Any]:
    """For a tuple of one value, since pydantic takes no config for a bare dataclass."""
    return TypeAdapter(tuple[hint], config=ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True))


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _paths_as_text(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_reinterpreted(given: Any, parsed: Any) -> bool:
    """Whether pydantic took "no" for False, or True for 1. Its strict mode would refuse NumPy's numbers too."""
    if isinstance(parsed, dict):
        return any(map(_is_reinterpreted, given.values(), parsed.values()))
    if isinstance(parsed, list | tuple):
        return any(map(_is_reinterpreted, given, parsed))
    if isinstance(parsed, Real):
        return not isinstance(given, Real) or isinstance(given, bool) != isinstance(parsed, bool)
    return False


def _describe(hint: Any) -> str:
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Annotated:
        return getattr(arguments[1], "description", None) or _describe(arguments[0])
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin in (tuple, list):
        return f"a list (each item {_describe(arguments[0])})"
    return _DESCRIPTIONS.get(hint, "a table")
