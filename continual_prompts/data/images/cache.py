"""Decoded pixels, kept so that no file is decoded twice."""

import math
import os
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Hashable
from threading import Lock
from typing import Any

import numpy as np

MEMORY_BYTES = 16 * 2**20
DISK_BYTES = 50 * 10**9
SHARE_OF_FREE_DISK = 1 / 3  # of what is free at each write, so that any number of caches never fill a disk
ITEM_BYTES = 16 * 2**20


class PixelCache:
    """Uint8 arrays by kind and row, in memory at first and then in a temporary file.

    The file has no name, so it goes with the cache or with the process, however that ends. A full cache keeps what it
    has: every pass reads every image, so making room for one would only lose another.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES, buffering=0)  # noqa: SIM115
        self._places: dict[Hashable, dict[int, tuple[int, tuple[int, ...]]]] = defaultdict(dict)  # offset and shape
        self._size = 0
        self._is_broken = False
        self._lock = Lock()
        self._owner = os.getpid()  # a forked process would share the file's position, and so goes without
        weakref.finalize(self, self._file.close)

    def __reduce__(self) -> tuple[Any, ...]:
        return PixelCache, ()  # a copy starts empty

    def has(self, kind: Hashable, row: int) -> bool:
        return row in self._places[kind]

    def get(self, kind: Hashable, row: int) -> np.ndarray | None:
        if not self.has(kind, row) or os.getpid() != self._owner:
            return None
        offset, shape = self._places[kind][row]
        with self._lock:
            if self._is_broken:
                return None
            self._file.seek(offset)
            content = self._file.read(math.prod(shape))
        is_whole = len(content) == math.prod(shape)  # a quota may have cut short the move from memory to disk
        return np.frombuffer(content, np.uint8).reshape(shape) if is_whole else None

    def put(self, kind: Hashable, row: int, pixels: np.ndarray) -> None:
        if pixels.nbytes > ITEM_BYTES or os.getpid() != self._owner:
            return
        with self._lock:
            end = self._size + pixels.nbytes
            try:
                if self._is_broken or not _has_room(end):
                    return
                self._file.seek(self._size)
                self._file.write(pixels.tobytes())
                self._is_broken = self._file.tell() != end
            except OSError:  # a quota, or no folder to write in: decoding again is slower, and as good
                self._is_broken = True
            self._places[kind][row] = (self._size, pixels.shape)
            self._size = end


def _has_room(size: int) -> bool:
    if size <= MEMORY_BYTES:
        return True
    return size <= min(DISK_BYTES, SHARE_OF_FREE_DISK * shutil.disk_usage(tempfile.gettempdir()).free)
