"""Passes over images, as the tensors that the backbone reads."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..utils.devices import quickest_batch_size, send
from ..utils.processes import Processes
from .batches import batched, batches_in_threads, progress_bar
from .images.inputs import ImageSource
from .images.pictures import Frames
from .images.preprocessing import Preprocessing
from .labelled import LabelledImages
from .squares import square_batches

Encode = Callable[[Tensor], Tensor]
HashedEncode = Callable[[Tensor, Sequence[int]], Tensor]


@dataclass
class TaskImages:
    """Unaugmented passes over labelled images, in which every image counts once."""

    images: LabelledImages
    labels: Tensor  # [images], indices into the model's class names
    preprocessing: Preprocessing
    device: torch.device
    processes: Processes

    def __len__(self) -> int:
        return len(self.images)

    def encode(self, encode: Encode, rows: Sequence[int] | None = None) -> Tensor:
        """Pass the unaugmented images through a function, a batch at a time and without gradients.

        Args:
            encode: From pixel values on the model's device to a tensor with a row for each image.
            rows: Only these images. By default, all.

        Returns:
            The results, as one tensor on the CPU.
        """
        return self.encode_by_hash(lambda pixel_values, _: encode(pixel_values), rows)

    def encode_by_hash(self, encode: HashedEncode, rows: Sequence[int] | None = None) -> Tensor:
        """Like `encode`, for a function that is also given the hashes of its batch's images."""
        # Filled in place: many small results kept between large buffers would fragment the heap.
        whole = torch.empty(0)
        filled = 0
        for part in self.stream(encode, rows):
            if not filled:
                whole = part.new_empty(len(self) if rows is None else len(rows), *part.shape[1:])
            whole[filled : filled + len(part)] = part
            filled += len(part)
        return whole

    def stream(self, encode: HashedEncode, rows: Sequence[int] | None) -> Iterator[Tensor]:
        """`encode` of each batch, on the CPU. All processes receive all of them."""
        rows = range(len(self)) if rows is None else rows
        batches = batched(rows, quickest_batch_size(self.device) * self.processes.size)
        own_rows = [[batch[index] for index in self.processes.shard(len(batch))] for batch in batches]
        own_squares = batches_in_threads(lambda row: self.images.squares(row, self.preprocessing), own_rows)
        shown = progress_bar(own_squares, "encoding", len(batches))
        for own, squares in zip(own_rows, shown, strict=True):
            encoded = None
            if own:
                pixel_values = normalised(self.preprocessing, squares, self.device)
                with torch.no_grad():
                    encoded = encode(pixel_values, [self.images.hashes[row] for row in own]).cpu()
            yield torch.cat([part for part in self.processes.gather(encoded) if part is not None])

    def with_queries(self, queries: Tensor, is_new: Tensor) -> "TaskData":
        return TaskData(self.images, self.labels, self.preprocessing, self.device, self.processes, queries, is_new)


@dataclass
class TaskData(TaskImages):
    """What a method sees of a task's images. Its tensors are on the CPU, and whole in every process.

    Attributes:
        labels: [images], each one's place among all the model's classes.
        queries: [images, feature size], each one's feature from before the task.
        is_new: [images], False for one that was learned under its label before, and must not count again.

    Example:
        ```python
        features = data.encode(backbone.image)
        mean = features[data.is_new & (data.labels == 0)].mean(dim=0)
        ```
    """

    queries: Tensor
    is_new: Tensor

    def where(self, keep: Tensor) -> Self:
        """The images in the mask `keep`."""
        images = self.images.where(keep.tolist())
        labels = self.labels[keep]
        return replace(self, images=images, labels=labels, queries=self.queries[keep], is_new=self.is_new[keep])


def pixel_values(preprocessing: Preprocessing, images: Sequence[ImageSource | Frames]) -> Tensor:
    """Float32, on the CPU."""
    squares = [one for batch in square_batches(preprocessing, images, 1) for one in batch.values()]
    return normalised(preprocessing, squares, torch.device("cpu"))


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
