"""A base model's folder is never published. The machine that pushes remembers it instead, by the base's fingerprint."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants

from .files import write_atomically
from .manifest import Manifest


def without_base_folder(manifest: Manifest) -> Manifest:
    base = manifest.base
    if base.name is None or base.hub_name:
        return manifest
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
