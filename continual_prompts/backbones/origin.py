"""Where a base model came from: its name, and its commit on the Hub."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from torch import nn

from .identity import Token
from .quiet import loading_quietly


def name_of(model: Any) -> str | None:
    """Its Hub name, or its folder's absolute path. None if it was built in memory."""
    name = model.name_or_path
    if name and (Path(name).is_dir() or Path(name).is_absolute()):
        return str(Path(name).resolve())
    return name or None


def find_commit(name: str, architecture: Any, has_our_weights: Callable[[nn.Module], bool], token: Token) -> str | None:
    """The commit that a base was loaded from, of which newer transformers keep no record.

    It is the default branch's, unless the cache holds another commit and the weights are that one's.
    """
    try:
        newest = Path(hf_hub_download(name, "config.json", token=token)).parent.name
    except (OSError, HFValidationError):  # it is private, or we are offline
        newest = None
    snapshots = sorted(_snapshots_with_weights(name), key=lambda snapshot: snapshot.name != newest)
    if [snapshot.name for snapshot in snapshots] == [newest]:  # as nearly always, which spares a second load
        return newest
    for snapshot in snapshots:
        try:
            with loading_quietly(name), torch.random.fork_rng(devices=[]):
                candidate = architecture.from_pretrained(snapshot, dtype=torch.float32)
        except OSError:  # half downloaded
            continue
        if has_our_weights(candidate):
            return snapshot.name
    return newest


def _snapshots_with_weights(name: str) -> Iterator[Path]:
    repository = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
    for snapshot in sorted(repository.glob("snapshots/*")):
        if any(file.suffix in (".safetensors", ".bin") for file in snapshot.iterdir()):
            yield snapshot
