"""From images to the tensors that the backbone reads."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..utils.devices import send
from .batches import batches_in_threads
from .images.depth import Faint, warn_of_faint
from .images.frames import Frames
from .images.pictures import ImageSource
from .images.preprocessing import Preprocessing


def pixel_values(preprocessing: Preprocessing, images: Sequence[ImageSource | Frames]) -> Tensor:
    """Float32, on the CPU."""
    (squares,) = _squares(preprocessing, [images])
    return normalised(preprocessing, squares, torch.device("cpu"))


def pixel_batches(
    preprocessing: Preprocessing, images: Sequence[ImageSource | Frames], batch_size: int, device: torch.device
) -> Iterator[Tensor]:
    """The images' pixel values on `device`, a batch at a time."""
    batches = [images[start : start + batch_size] for start in range(0, len(images), batch_size)]
    for squares in _squares(preprocessing, batches):
        yield normalised(preprocessing, squares, device)


def normalised(preprocessing: Preprocessing, squares: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """From uint8 [frames, size, size, 3] for each image, which is what travels, to float32 on `device`.

    The result is [images, 3, size, size]. With clips it is [clips, frames, 3, size, size], and images are repeated.
    """
    length = max(map(len, squares), default=1)
    shape = (len(squares), length, preprocessing.size, preprocessing.size, 3)
    stacked = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    channels = slice(None, None, -1 if preprocessing.bgr else 1)
    if squares:  # in one call, during which the workers may have the GIL
        np.stack([np.broadcast_to(frames[..., channels], shape[1:]) for frames in squares], out=stacked.numpy())
    statistics = torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float32, device="cpu")
    mean, std = send(statistics, device)[..., None, None]
    pixels = send(stacked, device).movedim(-1, -3).contiguous().float()
    return pixels.sub_(mean).div_(std).squeeze(1)


def _squares(
    preprocessing: Preprocessing, batches: Sequence[Sequence[ImageSource | Frames]]
) -> Iterator[list[np.ndarray]]:
    faint: list[Faint] = []

    def read(image: ImageSource | Frames) -> np.ndarray:
        frames = preprocessing.frames(image)
        if found := frames.take_faint():
            faint.append(found)
        return frames.to_array()

    yield from batches_in_threads(read, batches)
    warn_of_faint(faint)
