"""The caller's open files and lazy images, which several threads may come to read, and more than once."""

from threading import Lock
from typing import IO
from weakref import WeakKeyDictionary, WeakValueDictionary

_guard = Lock()
_locks: WeakValueDictionary[int, Lock] = WeakValueDictionary()
_drained: WeakKeyDictionary[IO[bytes], bytes] = WeakKeyDictionary()


def lock_of(shared: object) -> Lock:
    """The same lock for all who hold or await it at one time."""
    with _guard:
        return _locks.setdefault(id(shared), Lock())


def content_of(file: IO[bytes]) -> bytes:
    """All of it, with its position left alone. What a pipe or a download gave is remembered while that object lives."""
    with lock_of(file):
        if not hasattr(file, "seek") or (hasattr(file, "seekable") and not file.seekable()):
            _drained[file] = file.read() or _drained.get(file, b"")  # a pipe may have brought another image since
            return _drained[file]
        position = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(position)
        return content
