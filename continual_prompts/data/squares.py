"""Images as the squares that a base reads. Nothing here needs torch."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from .batches import batched, batches_in_threads
from .images.depth import Faint, warn_of_faint
from .images.inputs import ImageSource, UnreadableImageError, name_of, shortened
from .images.pictures import Frames
from .images.preprocessing import Preprocessing


def square_batches(
    preprocessing: Preprocessing,
    images: Sequence[ImageSource | Frames],
    batch_size: int,
    on_unreadable: Callable[[str], None] | None = None,
    *,
    takes_clips: bool = True,
) -> Iterator[dict[int, np.ndarray]]:
    """Each image's squares by its index. With `on_unreadable`, which is told why, a batch may lack some or all."""
    faint: list[Faint | None] = [None] * len(images)

    def read(index: int) -> tuple[int, np.ndarray | str]:
        try:
            frames = preprocessing.frames(images[index])
            if len(frames) > 1 and not takes_clips:
                source = images[index]
                name = "a clip" if isinstance(source, Frames) else shortened(name_of(source) or f"image {index}")
                raise UnreadableImageError(f"Cannot read {name}: it is a clip, which needs the model's folder.")
        except UnreadableImageError as error:
            if on_unreadable is None:
                raise
            return index, str(error)
        faint[index] = frames.faint
        return index, frames.to_array()

    for batch in batches_in_threads(read, batched(range(len(images)), batch_size)):
        for _, outcome in batch:
            if on_unreadable and isinstance(outcome, str):
                on_unreadable(outcome)
        yield {index: outcome for index, outcome in batch if not isinstance(outcome, str)}
    warn_of_faint(faint)
