"""A lock for objects that get copied."""

import threading
from typing import Any


class CopyableLock:
    """A reentrant lock, whose copy or pickle is a new one that nobody holds."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return CopyableLock, ()
