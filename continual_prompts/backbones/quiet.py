"""Loading a base model with nothing in the log, and any failure in one line."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.utils import logging

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def loading_quietly(name: str, advice: str = "") -> Iterator[None]:
    """No report of unused weights, which the fingerprint makes needless."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(max(verbosity, logging.ERROR))
    hook = logging.set_tqdm_hook(_bar_for_terminals)
    try:
        yield
    except Exception as error:  # timm, safetensors and pickle each have kinds of their own
        cause = _lfs_pointer_in(name) or str(error).strip().partition("\n")[0]
        raise OSError(f"Cannot load the base model {name}: {cause} {advice}".strip()) from error
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


def _lfs_pointer_in(folder: str) -> str | None:
    for file in sorted(Path(folder).glob("*.safetensors")) or sorted(Path(folder).glob("*.bin")):
        if file.is_file() and file.stat().st_size < 1024 and file.read_bytes().startswith(_LFS_POINTER):
            return f"{file.name} is only a Git LFS pointer. Install Git LFS, and run `git lfs pull` in that folder."
    return None


def _bar_for_terminals(make_bar: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make_bar(*arguments, **(options if sys.stderr.isatty() else options | {"disable": True}))
