"""Pairs of an image and its label, in a list or in a torch `Dataset`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..images.inputs import EncodedImage, ImageSource
from .labels import label_texts


class PairedImages(Sequence[ImageSource]):
    """Asks for one pair at a time, so that a data set's images stay on disk."""

    def __init__(self, pairs: Any) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: Any) -> Any:
        return image_of(self.pairs[index], index)


def image_of(item: Any, index: int) -> ImageSource:
    """Of a pair, or of an item that is an image alone."""
    image = item[0] if isinstance(item, tuple | list) else item
    if isinstance(image, bytes):
        return EncodedImage(f"the image of pair {index}", image)
    return _from_tensor(image) if hasattr(image, "permute") else image


def read_pairs(pairs: Any) -> tuple[PairedImages, list[str], list[str]]:
    """The images, their labels, and the order of classes if the data set gives one."""
    if not (hasattr(pairs, "__len__") and hasattr(pairs, "__getitem__")) or isinstance(pairs, Mapping):
        raise TypeError(
            "Data is a path, a Hub name, a datasets.Dataset, a DataFrame, or (image, label) pairs in a list or a "
            f"torch Dataset with a length, not {type(pairs).__name__}."
        )
    by_id = _class_names(pairs)
    cells = {}
    for index in range(len(pairs)):
        pair = pairs[index]
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"Item {index} of the data must be a pair (image, label), not {pair!r:.60}.")
        label = pair[1].tolist() if hasattr(pair[1], "tolist") else pair[1]  # numpy's and torch's numbers
        cells[index] = by_id.get(label, label) if isinstance(label, int) else label
    are_names = all(isinstance(label, str) for label in cells.values())
    labels = label_texts(cells, "Pair {}".format, are_names=are_names, if_a_class="give every label as text")
    return PairedImages(pairs), list(labels.values()), [by_id[number] for number in sorted(by_id)]


def _class_names(pairs: Any) -> dict[int, str]:
    """What the labels 0, 1, ... stand for, where torchvision's data sets keep it."""
    if hasattr(pairs, "dataset") and hasattr(pairs, "indices"):  # a Subset
        return _class_names(pairs.dataset)
    if parts := getattr(pairs, "datasets", None):  # a ConcatDataset
        first, *others = map(_class_names, parts)
        if any(names != first for names in others):
            raise ValueError("The joined data sets number their classes differently. Give each pair its class's name.")
        return first
    if getattr(pairs, "target_transform", None) is not None:  # which may renumber them
        return {}
    listed = {name: number for number, name in enumerate(getattr(pairs, "classes", ())) if isinstance(name, str)}
    mapped = {name: int(number) for name, number in getattr(pairs, "class_to_idx", {}).items() if isinstance(name, str)}
    if not listed or any(listed.get(name, number) != number for name, number in mapped.items()):
        return {number: name for name, number in reversed(mapped.items())}  # which the labels were made from
    return dict(enumerate(pairs.classes))


def _from_tensor(image: Any) -> Any:
    if image.is_floating_point():
        raise ValueError(
            "The data set gives floating-point tensors, whose range is ambiguous. Take away its transform, so that "
            "it gives PIL images or uint8 tensors: the model resizes and normalises them itself."
        )
    has_channels_first = image.ndim == 3 and image.shape[0] in (1, 3, 4)
    return (image.permute(1, 2, 0) if has_channels_first else image).cpu().numpy()  # [height, width, channels]
