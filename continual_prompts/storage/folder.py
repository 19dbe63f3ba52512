"""A model in a folder."""

import errno
import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import constants

from .card import CARD_NAME, model_card
from .files import PARTIAL_SUFFIX, Bundle, SavedModel, patiently, refuse_lfs_pointer, verified_content, write_atomically
from .manifest import MANIFEST_NAME, SUBFOLDERS, TENSOR_FILE, Manifest

logger = logging.getLogger(__name__)

FIRST_SAVE = ".first-save"  # marks the tensor files of a save that has not committed yet, which may be deleted


def holds_model(folder: Path) -> bool:
    return (folder / MANIFEST_NAME).is_file()


def open_folder(folder: Path) -> SavedModel:
    if not holds_model(folder):
        reason = f"{MANIFEST_NAME} is missing" if folder.exists() else "the folder does not exist"
        raise FileNotFoundError(f"{folder} holds no saved model: {reason}.")
    refuse_lfs_pointer(folder / MANIFEST_NAME)
    root = folder.resolve()
    return SavedModel(Manifest.read(folder / MANIFEST_NAME), root.joinpath, is_local=True)


def refuse_occupied(folder: Path) -> None:
    """A model may go into a folder that is new, or empty but for hidden files and the remains of a failed save."""
    if holds_model(folder) or not folder.exists():
        return
    if not folder.is_dir():
        raise FileExistsError(f"{folder} is a file. A model needs a new or empty folder.")
    own_files = set(_own_files(folder))
    for path in _contents(folder):
        is_own_folder = path.parent == folder and path.name in SUBFOLDERS and path.is_dir()
        if not (path.name.startswith(".") or is_own_folder or path in own_files):
            raise FileExistsError(f"{folder} holds something else ({path.name}). A model needs a new or empty folder.")
    if own_files and not (folder / FIRST_SAVE).exists():
        raise FileExistsError(
            f"{folder} holds a model's tensor files without its {MANIFEST_NAME}, as an unfinished copy would. "
            "Complete the copy, or choose a new or empty folder."
        )


def locked(folder: Path) -> AbstractContextManager[None]:
    refuse_occupied(folder)
    return exclusive(folder)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """One writer at a time. The lock can be nested, and ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / ".lock", is_singleton=True)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        logger.warning("Waiting for another process that is changing %s.", folder)
        held = lock.acquire()
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        advice = "Use a folder on a local disk and copy it there, or mount it with locking on."
        raise OSError(
            error.errno, f"{folder} is on a file system without locks, which saving needs. {advice}"
        ) from None
    with held:
        yield


def write_folder(folder: Path, bundle: Bundle, source_card: bytes = b"") -> None:
    """`source_card` is that of the folder which the model is copied from."""
    manifest = without_base_folder(bundle.manifest) if bundle.manifest.is_inference_only else bundle.manifest
    card = folder / CARD_NAME
    with locked(folder):
        if holds_model(folder):
            manifest.check_replaces(open_folder(folder).manifest, str(folder))
        else:
            write_atomically(folder / FIRST_SAVE, b"")
        for record in manifest.files:
            if verified_content(folder / record.path, record) is None:
                write_atomically(folder / record.path, bundle.contents[record.path])
        write_atomically(folder / MANIFEST_NAME, manifest.to_bytes())  # the one step that commits the save
        (folder / FIRST_SAVE).unlink(missing_ok=True)
        new_card = model_card(manifest, folder.resolve().name, card.read_bytes() if card.exists() else source_card)
        stale = set(_own_files(folder)) - {folder / record.path for record in manifest.files}
        tidying = {path: partial(patiently, path.unlink) for path in stale}
        for path, tidy in (tidying | {card: partial(write_atomically, card, new_card)}).items():
            try:
                tidy()
            except PermissionError:
                logger.warning("Saved, but %s is in use and still holds what it did. Close it, and save again.", path)


def _contents(folder: Path) -> list[Path]:
    return [*folder.iterdir(), *(path for name in SUBFOLDERS for path in folder.glob(f"{name}/*"))]


def _own_files(folder: Path) -> Iterator[Path]:
    for path in _contents(folder):
        name = path.name[1 : -len(PARTIAL_SUFFIX)] if path.match(f".*{PARTIAL_SUFFIX}") else path.name
        if TENSOR_FILE.fullmatch(path.with_name(name or path.name).relative_to(folder).as_posix()):
            yield path


def without_base_folder(manifest: Manifest) -> Manifest:
    """No copy for others names the base's folder. The machine that makes one keeps a note of it."""
    base = manifest.base
    if base.name is None or base.hub_name:
        return manifest
    with suppress(OSError):  # with a read-only cache, the copy needs its base given here too
        if Path(base.name).is_dir():  # or it might replace a note that is right
            write_atomically(_note(manifest), os.fsencode(base.name))
    return replace(manifest, base=replace(base, name=None))


def with_base_folder(manifest: Manifest) -> Manifest:
    note = _note(manifest)
    if manifest.base.name or not note.is_file():
        return manifest
    return replace(manifest, base=replace(manifest.base, name=os.fsdecode(note.read_bytes())))


def _note(manifest: Manifest) -> Path:
    """Notes outlive releases, so this text never changes, whatever the class and its fields are called."""
    fingerprint = manifest.base.fingerprint
    key = f"Fingerprint(signs={fingerprint.signs!r}, magnitudes={fingerprint.magnitudes!r})"
    return Path(constants.HF_ASSETS_CACHE, "continual-prompts", "bases", hashlib.sha256(key.encode()).hexdigest())
