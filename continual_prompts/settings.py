"""Dataclasses that check their own fields, whether these come from Python, TOML or JSON."""

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Collection, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Self, Union, get_args, get_origin, get_type_hints


class Range(NamedTuple):
    description: str
    low: float
    high: float = math.inf


Count = Annotated[int, Range("a whole number of at least 1", 1)]
Index = Annotated[int, Range("a whole number of at least 0", 0)]
Positive = Annotated[float, Range("a number above 0", math.ulp(0))]
Weight = Annotated[float, Range("a number of at least 0", 0)]
Share = Annotated[float, Range("a number from 0 to 1", 0, 1)]

_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "left out"}


@dataclasses.dataclass(kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        hints = get_type_hints(type(self), include_extras=True)
        for name in self.field_names():
            setattr(self, name, checked(name, getattr(self, name), hints[name]))

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        refuse_unknown("setting", values, cls.field_names())
        for field in dataclasses.fields(cls):
            if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
                raise ValueError(f"{field.name} is missing.")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def refuse_unknown(kind: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(str(name).lower(), known, n=1)
            advice = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(list(known)[:50])}."
            raise ValueError(f"There is no {kind} {name!r}. {advice}")


def checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a `ValueError` that names it."""
    try:
        return _convert(value, hint)
    except (TypeError, OverflowError):
        raise ValueError(f"{name} must be {_describe(hint)}, not {value!r:.80}.") from None


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if origin in (Union, UnionType):
        for option in arguments:
            try:
                return _convert(value, option)
            except TypeError:
                continue
    elif origin is Annotated:
        if arguments[1].low <= (number := _convert(value, arguments[0])) <= arguments[1].high:
            return number
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple | range):
            return tuple(_convert(item, arguments[0]) for item in value)
    elif origin is dict:
        if isinstance(value, Mapping):
            return {_convert(key, arguments[0]): _convert(item, arguments[1]) for key, item in value.items()}
    elif hint in (int, float):
        if is_number and (hint is float or value == int(value)):
            return hint(value)
    elif hint is Any or isinstance(value, hint):
        return value
    elif hint is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    elif issubclass(hint, Settings) and isinstance(value, Mapping):
        return hint.from_dict(value)
    raise TypeError


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is Annotated:
        return arguments[1].description
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        return f"a list (each item {_describe(arguments[0])})"
    return _DESCRIPTIONS.get(hint, "a table")
