"""Time and peak memory, on a CPU or a GPU. The CPU's peak is read from /proc, so this needs Linux."""

import ctypes
import re
import time
from pathlib import Path
from typing import NamedTuple

import torch


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the whole process, or of torch's tensors on the GPU


def resident_megabytes(field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def seconds_of(function, *arguments):
    def now():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    started = now()
    function(*arguments)
    return now() - started


def measure(function, *arguments):
    on_gpu = torch.cuda.is_initialized()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or what an earlier call has freed would still count
        Path("/proc/self/clear_refs").write_text("5")
    seconds = seconds_of(function, *arguments)
    return Cost(seconds, torch.cuda.max_memory_allocated() / 2**20 if on_gpu else resident_megabytes("VmHWM"))
