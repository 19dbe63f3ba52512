"""The Accelerator that trains, its processes and its trackers."""

import os
from typing import Any

import torch
from accelerate import Accelerator

from ..utils.processes import Processes


def default_accelerator(**options: Any) -> Accelerator:
    # Unless it is told to use the CPU, Accelerate takes each of several CPU processes for a run of its own.
    return Accelerator(cpu=_launched_processes() > 1 and not torch.accelerator.is_available(), **options)


def log(accelerator: Accelerator, figures: dict[str, float], step: int) -> None:
    if accelerator.log_with and not accelerator.trackers:
        accelerator.init_trackers("continual-prompts")
    accelerator.log(figures, step=step)


def _launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def processes_of(accelerator: Accelerator) -> Processes:
    if accelerator.num_processes < _launched_processes():
        raise ValueError("Several processes were launched, but this Accelerator sees one. Use Accelerator(cpu=True).")
    if (kind := accelerator.distributed_type.value) != "NO" and not kind.startswith("MULTI_"):
        raise ValueError(f"{kind} is not supported. Few parameters train, so plain data parallelism is enough.")
    return Processes(accelerator.process_index, accelerator.num_processes)
