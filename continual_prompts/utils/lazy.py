"""Values that are read or computed only if someone asks for them."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

Value = TypeVar("Value")
Other = TypeVar("Other")


class Lazy(Generic[Value]):
    """A value that never changes, and is computed at the first `get`."""

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute = compute

    @classmethod
    def of(cls, value: Value) -> Self:
        return cls(lambda: value)

    def get(self) -> Value:
        value = self._compute()
        self._compute = lambda: value
        return value

    def map(self, function: Callable[[Value], Other]) -> "Lazy[Other]":
        return Lazy(lambda: function(self.get()))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy.of, (self.get(),)
