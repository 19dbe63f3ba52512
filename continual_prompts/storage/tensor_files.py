"""Between tensors and the contents of their files, which are named by their checksums."""

import hashlib
import os
from collections import UserDict
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..utils.lazy import Lazy
from ..utils.tensors import Tensors
from .files import SavedModel
from .manifest import FileRecord


class FixedTensors(dict[str, Tensor]):
    """Tensors that never change, so that only the first save has to hash them."""

    @cached_property
    def checksum(self) -> tuple[str, int]:
        """Of their file: its SHA-256, and its size."""
        content = serialise(self)
        return hashlib.sha256(content).hexdigest(), len(content)


class TensorFiles(UserDict[str, Any]):
    """Files' contents by path. Each is made when it is asked for, so that a save never holds them all at once."""

    def add(self, stem: str, tensors: Mapping[str, Tensor]) -> FileRecord:
        digest, size = (tensors if isinstance(tensors, FixedTensors) else FixedTensors(tensors)).checksum
        record = FileRecord(path=f"{stem}-{digest[:16]}.safetensors", sha256=digest, size=size)
        self.data[record.path] = tensors
        return record

    def __getitem__(self, path: str) -> bytes:
        return serialise(self.data[path])


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    distinct = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        distinct[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    return safetensors.torch.save(distinct)


def read_tensors(saved: SavedModel, record: FileRecord) -> Tensors:
    try:
        return safetensors.torch.load(saved.content(record))
    except SafetensorError as error:
        raise ValueError(f"The model's file {record.path} is damaged: {error}") from error


def read_later(saved: SavedModel, record: FileRecord) -> Lazy[Tensors]:
    """The file is read, and checked, only when its tensors are needed. By then its folder may be gone."""
    kept = None  # a mapping of the file, which reads nothing and outlives its deletion. On Windows it would prevent it.
    if saved.is_local and os.name == "posix" and (path := saved.locate(record.path)).is_file():
        with suppress(RuntimeError):  # it is cut short or unreadable, which reading it will say
            kept = torch.from_file(str(path), shared=False, size=record.size, dtype=torch.uint8)

    def read() -> Tensors:
        if kept is not None and not path.exists() and record.matches(content := kept.numpy().tobytes()):
            return safetensors.torch.load(content)
        return read_tensors(saved, record)

    return Lazy(read)
