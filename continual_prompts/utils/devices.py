"""Devices and number formats: as users name them, and what differs between a CPU and a GPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from .settings import checked

Precision = Literal["auto", "fp32", "bf16", "fp16"]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def quickest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Without instructions of its own, bfloat16 is several times slower than float32.
    return torch.bfloat16 if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else torch.float32


def predicting_in(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """In float32, an autocast block of the caller's still counts."""
    dtype = DTYPES.get(checked("precision", precision, Precision)) or quickest_dtype(device)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """On `device` and the CPU. What is stored must not depend on an autocast block that the caller is in."""
    with torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False):
        yield


def available_device(name: str | int | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        return torch.empty(0, device=device).device  # which also gives "cuda" its number
    except (AssertionError, ImportError, RuntimeError) as error:  # as torch reports a kind that it was built without
        reason = str(error).splitlines()[0].rstrip(".")
        raise ValueError(f"Cannot use the device {str(name)!r}: {reason:.120}.") from None


def described(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain `to` would stall until the GPU has worked off its queue, and then leave it idle."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def rows_at(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`, whose gradient a CPU's threads would add up in any order, so that no run could be repeated."""
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)


def quickest_batch_size(device: torch.device) -> int:
    """For passes without gradients. On a CPU, CLIP L/14 takes half as long again for each image in a batch of 32."""
    return 16 if device.type == "cpu" else 64
