"""From images to the tensors that the backbone reads."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..utils.devices import send
from .batches import in_threads
from .frames import Frames
from .images import ImageSource
from .preprocessing import Preprocessing


def pixel_values(preprocessing: Preprocessing, images: Sequence[ImageSource | Frames]) -> Tensor:
    """Float32, on the CPU."""
    return normalised(preprocessing, [preprocessing.frames(image) for image in images])


def normalised(preprocessing: Preprocessing, items: Sequence[Frames]) -> Tensor:
    """Float32 [images, 3, size, size]. With clips, [clips, frames, 3, size, size], and images are repeated."""
    length = max(map(len, items), default=1)
    arrays = [np.asarray(frame) for frames in items for frame in frames * (length // len(frames))]
    pixels = np.array(arrays, np.float32).reshape(-1, length, preprocessing.size, preprocessing.size, 3)
    pixels -= np.array(preprocessing.mean, np.float32)
    pixels /= np.array(preprocessing.std, np.float32)
    return torch.from_numpy(np.ascontiguousarray(np.moveaxis(pixels, -1, -3))).squeeze(1)


def pixel_batches(
    preprocessing: Preprocessing, images: Sequence[ImageSource], batch_size: int, device: torch.device
) -> Iterator[Tensor]:
    """The images' pixel values on `device`, a batch at a time."""
    batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
    for batch in in_threads(lambda batch: pixel_values(preprocessing, batch), batches):
        yield send(batch, device)
