"""The number format in which the backbone runs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch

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
