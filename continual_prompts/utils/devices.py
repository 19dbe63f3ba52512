"""What differs between a CPU and a GPU."""

import torch
from torch import Tensor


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
