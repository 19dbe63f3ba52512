"""Keeps transformers from filling a log while we load a base model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging


@contextmanager
def loading_quietly(name: str) -> Iterator[None]:
    """No report of unused weights, which the fingerprint makes needless, and a failure in one line."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity(max(verbosity, logging.ERROR))
    hook = logging.set_tqdm_hook(_bar_for_terminals)
    try:
        yield
    except (ImportError, OSError, RuntimeError, ValueError) as error:  # timm refuses with the first and the third
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"Cannot load the base model {name}: {cause}") from error
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


def _bar_for_terminals(make_bar: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make_bar(*arguments, **(options if sys.stderr.isatty() else options | {"disable": True}))
