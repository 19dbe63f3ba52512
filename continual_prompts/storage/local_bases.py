"""No copy for others names the base's folder. The machine that makes one remembers it, by the base's fingerprint."""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants

from .files import write_atomically
from .manifest import Manifest


def without_base_folder(manifest: Manifest) -> Manifest:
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
    name = hashlib.sha256(repr(manifest.base.fingerprint).encode()).hexdigest()
    return Path(constants.HF_ASSETS_CACHE, "continual-prompts", "bases", name)
