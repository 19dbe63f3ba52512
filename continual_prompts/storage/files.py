"""Tensor files, named by their content and checked against it."""

import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from ..utils.lazy import Lazy
from .manifest import FileRecord, Manifest

PARTIAL_SUFFIX = ".partial"


class Bundle(NamedTuple):
    """A model that is ready to be written."""

    manifest: Manifest
    contents: dict[str, bytes]  # by path


class SavedModel(NamedTuple):
    """A model that is ready to be read."""

    manifest: Manifest
    locate: Callable[[str], Path]  # a file's place on this machine, after fetching it if need be
    is_local: bool

    def tensors_later(self, record: FileRecord) -> Lazy[dict[str, Tensor]]:
        """A folder's files are read now, since the next save into that folder deletes them."""
        if self.is_local and self.locate(record.path).exists():
            return Lazy.of(self.tensors(record))
        return Lazy(lambda: self.tensors(record))

    def bundle(self) -> Bundle:
        return Bundle(self.manifest, {record.path: self.content(record) for record in self.manifest.files})

    def tensors(self, record: FileRecord) -> dict[str, Tensor]:
        try:
            return safetensors.torch.load(self.content(record))
        except SafetensorError as error:
            raise ValueError(f"The model's file {record.path} is damaged: {error}") from error

    def content(self, record: FileRecord) -> bytes:
        path = self.locate(record.path)
        if not path.is_file():
            raise FileNotFoundError(f"The model's file {path} is missing.")
        if (content := verified_content(path, record)) is None:
            raise ValueError(f"The model's file {path} is damaged: it does not match its checksum.")
        return content


def serialise(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()})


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
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the new name must reach the disk before whatever relies on it
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
