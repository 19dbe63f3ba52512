"""Pairs of an image and its label, in a list or in a torch `Dataset`."""

from collections.abc import Sequence
from typing import Any

from .columns import label_text
from .images import EncodedImage, ImageSource


class PairedImages(Sequence[ImageSource]):
    """Asks for one pair at a time, so that a data set's images stay on disk."""

    def __init__(self, pairs: Any) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: Any) -> Any:
        image, _ = self.pairs[index]
        return EncodedImage(f"the image of pair {index}", image) if isinstance(image, bytes) else image


def read_pairs(pairs: Any) -> tuple[PairedImages, list[str], list[str]]:
    labels = []
    for index in range(len(pairs)):
        pair = pairs[index]
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"Item {index} of the data must be a pair (image, label), not {pair!r:.60}.")
        label = pair[1].tolist() if hasattr(pair[1], "tolist") else pair[1]  # numpy's and torch's numbers
        labels.append(label_text(label, f"Pair {index}"))
    return PairedImages(pairs), labels, []
