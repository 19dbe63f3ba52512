"""Passes over a set of labelled images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..utils.devices import quickest_batch_size
from ..utils.processes import Processes
from .batches import batches_in_threads, progress_bar
from .images.preprocessing import Preprocessing
from .labelled import LabelledImages
from .pixels import normalised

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

    def stream(
        self, encode: Callable[[Tensor], Tensor], rows: Sequence[int] | None = None, description: str = "encoding"
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """Rows and their `encode(pixel_values)` on the CPU, a batch at a time. All processes receive all of them."""
        return self._stream(lambda pixel_values, _: encode(pixel_values), rows, description)

    def encode(self, encode: Callable[[Tensor], Tensor], rows: Sequence[int] | None = None) -> Tensor:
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
        for _, part in self._stream(encode, rows, "encoding"):
            if not filled:
                whole = part.new_empty(len(self) if rows is None else len(rows), *part.shape[1:])
            whole[filled : filled + len(part)] = part
            filled += len(part)
        return whole

    def _stream(
        self, encode: HashedEncode, rows: Sequence[int] | None, description: str
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        rows = range(len(self)) if rows is None else rows
        step = quickest_batch_size(self.device) * self.processes.size
        batches = [rows[start : start + step] for start in range(0, len(rows), step)]
        own_rows = [[batch[index] for index in self.processes.shard(len(batch))] for batch in batches]
        own_squares = batches_in_threads(lambda row: self.images.squares(row, self.preprocessing), own_rows)
        shown = progress_bar(own_squares, description, len(batches))
        for batch, own, squares in zip(batches, own_rows, shown, strict=True):
            encoded = None
            if own:
                pixel_values = normalised(self.preprocessing, squares, self.device)
                with torch.no_grad():
                    encoded = encode(pixel_values, [self.images.hashes[row] for row in own]).cpu()
            yield batch, torch.cat([part for part in self.processes.gather(encoded) if part is not None])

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
