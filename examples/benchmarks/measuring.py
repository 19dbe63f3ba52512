"""Time and peak memory, on a CPU or a GPU. The CPU's peak is read from /proc, so this needs Linux."""

import ctypes
import re
import subprocess
import threading
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the whole process, or of torch's tensors on the GPU


class Load(NamedTuple):
    seconds: float
    megabytes: float  # the peak of the whole process, sampled
    gpu_megabytes: float | None  # the peak of torch's tensors
    gpu_busy: float | None  # the share of the time in which a kernel ran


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


def watch(function, *arguments):
    """Like `measure`, for work that loads the host and the GPU at once."""
    on_gpu = torch.cuda.is_initialized()
    ctypes.CDLL(None).malloc_trim(0)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with _Samples(resident_megabytes, 0.02) as megabytes, _Samples(_gpu_busy if on_gpu else float, 0.2) as busy:
        seconds = seconds_of(function, *arguments)
    if not on_gpu:
        return Load(seconds, max(megabytes), None, None)
    during = busy[1:] or busy  # the first reading covers the time before the call
    return Load(seconds, max(megabytes), torch.cuda.max_memory_allocated() / 2**20, mean(during))


def _gpu_busy():
    """Of the busiest card. NaN where the driver does not tell."""
    command = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    percentages = re.findall(r"(?m)^\d+", subprocess.run(command, capture_output=True, text=True).stdout)
    return max(map(int, percentages), default=float("nan")) / 100


class _Samples(threading.Thread):
    """While this is open, a list grows by `read()` every `interval` seconds."""

    def __init__(self, read, interval):
        super().__init__()
        self.read = read
        self.interval = interval
        self.values = [read()]
        self.is_closed = threading.Event()

    def run(self):
        while not self.is_closed.wait(self.interval):
            self.values.append(self.read())

    def __enter__(self):
        self.start()
        return self.values

    def __exit__(self, *_):
        self.is_closed.set()
        self.join()
