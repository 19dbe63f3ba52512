"""Streaming: work that runs a little ahead of its consumer, and the bar that shows it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ..utils.processes import is_main_process

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERS_VARIABLE = "CONTINUAL_PROMPTS_WORKERS"
MAX_WORKERS = 256
MAX_DEFAULT_WORKERS = 32  # a container may see hundreds of cores that it cannot use, and each worker holds a picture
_BATCHES_AHEAD = 2
_ITEMS_AHEAD = 4  # for each worker, so that one slow image does not leave the others idle


def worker_count() -> int:
    """What the user has set, or else this process's share of the cores that it may run on."""
    if given := os.environ.get(WORKERS_VARIABLE, "").strip():
        if not given.isdecimal() or not 1 <= int(given) <= MAX_WORKERS:
            raise ValueError(
                f"--workers, or {WORKERS_VARIABLE}, must be a whole number from 1 to {MAX_WORKERS}, not {given!r:.80}."
            )
        return int(given)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(max(1, cores // local_processes), MAX_DEFAULT_WORKERS)


def batched(rows: Sequence[int], size: int) -> list[Sequence[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def in_threads(work: Callable[[Item], Result], items: Iterable[Item], ahead: int = 0) -> Iterator[Result]:
    """Like `map`, with a bounded number of results made early: a few for each worker, and at least `ahead`."""
    for (result,) in batches_in_threads(work, ([item] for item in items), ahead):
        yield result


def batches_in_threads(
    work: Callable[[Item], Result], batches: Iterable[Iterable[Item]], ahead: int = _BATCHES_AHEAD
) -> Iterator[list[Result]]:
    """The results of each batch's items, which all workers share. Decoding and resizing do not hold the GIL."""
    workers = worker_count()
    pool = ThreadPoolExecutor(workers)
    pending: deque[list[Future[Result]]] = deque()
    pending_items = 0
    try:
        for batch in batches:
            pending.append([pool.submit(work, item) for item in batch])
            pending_items += max(1, len(pending[-1]))
            if len(pending) > ahead and pending_items - len(pending[0]) >= _ITEMS_AHEAD * workers:
                pending_items -= max(1, len(pending[0]))
                yield [future.result() for future in pending.popleft()]
        while pending:
            yield [future.result() for future in pending.popleft()]
    finally:
        pool.shutdown(cancel_futures=True)


def progress_bar(items: Iterable[Any], description: str, total: int, *, brief: bool = True, initial: int = 0) -> Any:
    """A bar on the main process's standard error. A brief one shows up only for slow work, and then clears itself."""
    options: dict[str, Any] = {"leave": False, "delay": 2} if brief else {}
    if not is_main_process():
        options["disable"] = True  # otherwise left to tqdm, which reads TQDM_DISABLE
    return tqdm(items, description, total, initial=initial, mininterval=1, **options)
