"""From images to the tensors that the backbone reads."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..utils.devices import send
from .batches import in_threads
from .images import ImageSource
from .preprocessing import Preprocessing


def pixel_values(preprocessing: Preprocessing, images: Sequence[ImageSource]) -> Tensor:
    """Float32, on the CPU."""
    return preprocessing.pixel_values([preprocessing.frames(image) for image in images])


def pixel_batches(
    preprocessing: Preprocessing, images: Sequence[ImageSource], batch_size: int, device: torch.device
) -> Iterator[Tensor]:
    """The images' pixel values on `device`, a batch at a time."""
    batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
    for batch in in_threads(lambda batch: pixel_values(preprocessing, batch), batches):
        yield send(batch, device)
