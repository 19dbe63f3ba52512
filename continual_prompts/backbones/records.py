"""What a saved model records of its base. Reading it needs neither torch nor transformers."""

import math
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import Self

from ..utils.settings import Settings

Token = str | bool | None  # for the Hub


@dataclass(kw_only=True)
class Fingerprint(Settings):
    """Recognises weights under any module names, in float32, bfloat16 or float16.

    Rounding keeps a number's sign, so the signs are hashed exactly, and the sizes are compared with a tolerance.
    """

    signs: str
    magnitudes: tuple[float, ...]

    def matches(self, other: Self) -> bool:
        pairs = zip(self.magnitudes, other.magnitudes, strict=False)
        return self.signs == other.signs and all(math.isclose(*pair, rel_tol=5e-3, abs_tol=1e-7) for pair in pairs)


@dataclass(kw_only=True)
class BaseIdentity(Settings):
    architecture: str
    name: str | None  # a Hub name or a folder; None if no name loads these weights
    revision: str | None
    fingerprint: Fingerprint

    @property
    def hub_name(self) -> str | None:
        """`name`, unless it is a folder of some machine, which is never published."""
        name = self.name or ""
        return None if PurePosixPath(name).is_absolute() or PureWindowsPath(name).is_absolute() else self.name
