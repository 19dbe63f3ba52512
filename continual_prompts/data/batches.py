"""Streaming: work that runs a little ahead of its consumer, and the bar that shows it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ..utils.processes import is_main_process

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = min(8, os.cpu_count() or 1)


def in_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, with a bounded number of results made ahead. Pillow decodes without holding the GIL."""
    with ThreadPoolExecutor(_THREADS) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def progress_bar(items: Iterable[Any], description: str, total: int, *, brief: bool = True, initial: int = 0) -> Any:
    """A bar on the main process's standard error. A brief one shows up only for slow work, and then clears itself."""
    options: dict[str, Any] = {"leave": False, "delay": 2} if brief else {}
    if not is_main_process():
        options["disable"] = True  # otherwise left to tqdm, which reads TQDM_DISABLE
    return tqdm(items, description, total, initial=initial, mininterval=1, **options)
