"""Tensor files, named by their content and checked against it."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from ..utils.lazy import Lazy
from .manifest import FileRecord, Manifest

PARTIAL_SUFFIX = ".partial"


class TensorFiles(Mapping[str, bytes]):
    """Files' contents by path. Each is made when it is asked for, so that a save never holds them all at once."""

    def __init__(self) -> None:
        self._tensors: dict[str, Mapping[str, Tensor]] = {}

    def add(self, stem: str, tensors: Mapping[str, Tensor]) -> FileRecord:
        record = describe(stem, serialise(tensors))
        self._tensors[record.path] = tensors
        return record

    def __getitem__(self, path: str) -> bytes:
        return serialise(self._tensors[path])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class Bundle(NamedTuple):
    """A model that is ready to be written."""

    manifest: Manifest
    contents: Mapping[str, bytes]  # by path


class SavedModel(NamedTuple):
    """A model that is ready to be read."""

    manifest: Manifest
    locate: Callable[[str], Path]  # a file's place on this machine, after fetching it if need be
    is_local: bool

    def tensors_later(self, record: FileRecord) -> Lazy[dict[str, Tensor]]:
        """The file is read, and checked, only when its tensors are needed. By then its folder may be gone."""
        kept = _keep_hold_of(self.locate(record.path), record.size) if self.is_local else None

        def read() -> dict[str, Tensor]:
            if kept is not None and not self.locate(record.path).exists():
                content = kept.numpy().tobytes()
                if hashlib.sha256(content).hexdigest() == record.sha256:
                    return _parse(content, record)
            return self.tensors(record)

        return Lazy(read)

    def bundle(self) -> Bundle:
        return Bundle(self.manifest, {record.path: self.content(record) for record in self.manifest.files})

    def tensors(self, record: FileRecord) -> dict[str, Tensor]:
        return _parse(self.content(record), record)

    def content(self, record: FileRecord) -> bytes:
        path = self.locate(record.path)
        if not path.is_file():
            raise FileNotFoundError(f"The model's file {path} is missing.")
        if (content := verified_content(path, record)) is None:
            raise ValueError(f"The model's file {path} is damaged: it does not match its checksum.")
        return content


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    distinct = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        distinct[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    return safetensors.torch.save(distinct)


def describe(stem: str, content: bytes) -> FileRecord:
    digest = hashlib.sha256(content).hexdigest()
    return FileRecord(path=f"{stem}-{digest[:16]}.safetensors", sha256=digest, size=len(content))


def verified_content(path: Path, record: FileRecord) -> bytes | None:
    if not path.is_file() or path.stat().st_size != record.size:
        return None
    content = path.read_bytes()
    return content if hashlib.sha256(content).hexdigest() == record.sha256 else None


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash, `path` holds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:  # a full disk names no file
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the new name must reach the disk before whatever relies on it
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _parse(content: bytes, record: FileRecord) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load(content)
    except SafetensorError as error:
        raise ValueError(f"The model's file {record.path} is damaged: {error}") from error


def _keep_hold_of(path: Path, size: int) -> Tensor | None:
    """A mapping of the file, which reads nothing and outlives its deletion. On Windows it would prevent that."""
    if os.name != "posix":
        return None
    try:
        return torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8) if path.is_file() else None
    except RuntimeError:  # it is cut short or unreadable, which reading it will say
        return None
