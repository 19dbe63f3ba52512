"""Devices, as users name them and as we name them to users."""

import torch


def available_device(name: str | int | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        return torch.empty(0, device=device).device  # which also gives "cuda" its number
    except (AssertionError, ImportError, RuntimeError) as error:  # as torch reports a kind that it was built without
        reason = str(error).splitlines()[0].rstrip(".")
        raise ValueError(f"Cannot use the device {str(name)!r}: {reason:.120}.") from None


def described(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
