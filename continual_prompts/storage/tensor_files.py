"""Between tensors and the contents of their files, which are named by their checksums."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from .manifest import FileRecord


class FixedTensors(dict[str, Tensor]):
    """Tensors that never change, so that only the first save has to hash them."""

    @cached_property
    def checksum(self) -> tuple[str, int]:
        """Of their file: its SHA-256, and its size."""
        content = serialise(self)
        return hashlib.sha256(content).hexdigest(), len(content)


class TensorFiles(Mapping[str, bytes]):
    """Files' contents by path. Each is made when it is asked for, so that a save never holds them all at once."""

    def __init__(self) -> None:
        self._tensors: dict[str, Mapping[str, Tensor]] = {}

    def add(self, stem: str, tensors: Mapping[str, Tensor]) -> FileRecord:
        digest, size = (tensors if isinstance(tensors, FixedTensors) else FixedTensors(tensors)).checksum
        record = FileRecord(path=f"{stem}-{digest[:16]}.safetensors", sha256=digest, size=size)
        self._tensors[record.path] = tensors
        return record

    def __getitem__(self, path: str) -> bytes:
        return serialise(self._tensors[path])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    distinct = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        distinct[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    return safetensors.torch.save(distinct)


def parse(content: bytes, record: FileRecord) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(content)
    except SafetensorError as error:
        raise ValueError(f"The model's file {record.path} is damaged: {error}") from error


def keep_hold_of(path: Path, size: int) -> Tensor | None:
    """A mapping of the file, which reads nothing and outlives its deletion. On Windows it would prevent that."""
    if os.name != "posix":
        return None
    try:
        return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8) if path.is_file() else None
    except RuntimeError:  # it is cut short or unreadable, which reading it will say
        return None
