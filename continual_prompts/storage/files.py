"""A model's files: checked when they are read, and written whole or not at all."""

import errno
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .card import CARD_NAME
from .manifest import FileRecord, Manifest

PARTIAL_SUFFIX = ".partial"
_PATIENCE = 50  # tenths of a second
# How network and container mounts say that they do not sync folders.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


class Bundle(NamedTuple):
    """A model that is ready to be written."""

    manifest: Manifest
    contents: Mapping[str, bytes]  # by path


class SavedModel(NamedTuple):
    """A model that is ready to be read."""

    manifest: Manifest
    locate: Callable[[str], Path]  # a file's place on this machine, after fetching it if need be
    is_local: bool

    def card(self) -> bytes:
        """Its model card, or nothing if it has none."""
        try:
            return self.locate(CARD_NAME).read_bytes()
        except FileNotFoundError:
            return b""

    def bundle(self) -> Bundle:
        return Bundle(self.manifest, {record.path: self.content(record) for record in self.manifest.files})

    def content(self, record: FileRecord) -> bytes:
        path = self.locate(record.path)
        if not path.is_file():
            raise FileNotFoundError(f"The model's file {path} is missing.")
        if (content := verified_content(path, record)) is None:
            refuse_lfs_pointer(path)
            raise ValueError(f"The model's file {path} is damaged: it does not match its checksum.")
        return content


def verified_content(path: Path, record: FileRecord) -> bytes | None:
    if not path.is_file() or path.stat().st_size != record.size:
        return None
    content = path.read_bytes()
    return content if record.matches(content) else None


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(32).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, and not the file. Run `git lfs pull` in its repository.")


def patiently(change: Callable[[], object]) -> None:
    """Windows neither replaces nor deletes a file while a reader has it open."""
    for _ in range(_PATIENCE):
        with suppress(PermissionError):
            change()
            return
        time.sleep(0.1)
    try:
        change()
    except PermissionError as error:
        raise PermissionError(error.errno, f"{error.strerror}. If a program has it open, close it.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """After a crash, `path` holds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        patiently(lambda: partial.replace(path))
    except OSError as error:  # a full disk names no file
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the new name must reach the disk before whatever relies on it
        _sync_folder(path.parent)


def _sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise OSError(error.errno, f"Cannot write {folder}: {error.strerror}") from error
