"""Which images show the same scene: resized and recompressed copies, and the frames of a burst.

All is told from perceptual hashes. Each bit of one is the side of a fixed random plane on which the picture's outlines
lie, so the share of bits in which two hashes differ is the angle between the pictures (Charikar's SimHash).
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from .pictures import Frames

HASH_BYTES = 32

# In how many of the 256 bits two hashes may differ. Those of unrelated pictures differ in about 110.
COPY = 24
SCENE = 38

_STRAYS = 5  # with so many friends for each rival around an image, the rivals are taken for slips
_NEIGHBOURS = 8  # that are compared with each hash, in each order
_TRIES = 16  # an image whose hash has misled so often gets no more, which bounds the time for a fixed camera

_EDGE = 32  # of the thumbnail
_COSINES = np.cos(np.pi / _EDGE * np.outer(np.arange(16), np.arange(_EDGE) + 0.5))  # [frequencies, pixels]
_COSINES[0] /= np.sqrt(2)
_FREQUENCIES = np.hypot(*np.indices((16, 16)))  # a photograph's amplitudes fall with them, so this evens them out
_COLOUR_FREQUENCIES = 6  # compression blurs the higher ones
_COEFFICIENTS = 16**2 + 2 * _COLOUR_FREQUENCIES**2
# Saved hashes depend on the planes, and NumPy does not promise that a seed will always give the same numbers.
_RANDOM_BYTES = np.frombuffer(hashlib.shake_256(b"scenes").digest(_COEFFICIENTS * HASH_BYTES), np.uint8)
_PLANES = np.unpackbits(_RANDOM_BYTES).reshape(8 * HASH_BYTES, _COEFFICIENTS) - 0.5


def perceptual_hash(frames: Frames) -> bytes:
    thumbnails = [np.asarray(frame.resize((_EDGE, _EDGE), Image.Resampling.BOX).convert("YCbCr")) for frame in frames]
    spectra = _FREQUENCIES * (_COSINES @ np.mean(thumbnails, axis=0).transpose(2, 0, 1) @ _COSINES.T)
    colour = spectra[1:, :_COLOUR_FREQUENCIES, :_COLOUR_FREQUENCIES]
    outlines = np.concatenate([spectra[0].ravel(), 2 * colour.ravel()])
    if np.abs(outlines).max() < 1:  # a blank picture has none, and is like nothing but itself
        return hashlib.shake_256(frames[0].tobytes()).digest(HASH_BYTES)
    softened = np.sign(outlines) * np.abs(outlines) ** 0.7  # or a few strong edges would decide every bit
    return np.packbits(_PLANES @ softened > 0).tobytes()


def as_array(hashes: Sequence[bytes]) -> np.ndarray:
    """Uint8 [images, HASH_BYTES]."""
    return np.frombuffer(bytearray().join(hashes), np.uint8).reshape(-1, HASH_BYTES)


def scene_numbers(hashes: np.ndarray, checksums: Sequence[int], labels: Sequence[str]) -> np.ndarray:
    """A number for each image, which the images of one scene share.

    They have one label, and are far more like each other than like any image with another. So the pictures of a fixed
    camera stay apart where a small detail decides their class.
    """
    count = len(hashes)
    _, classes = np.unique(labels, return_inverse=True)
    reach = np.full(count, float(SCENE))
    nearby = np.zeros((count, 2))  # of each image's pairs within a scene's distance: the friends, and the rivals
    for one, other, distances in _near_pairs(hashes):
        are_rivals = classes[one] != classes[other]
        np.minimum.at(reach, one[are_rivals], _reach(distances[are_rivals]))
        nearby += np.bincount((2 * one + are_rivals)[distances <= SCENE], minlength=2 * count).reshape(count, 2)
    friends, rivals = nearby.T
    reach[(rivals > 0) & (friends > _STRAYS * rivals)] = SCENE  # one wrong label must not break up a burst
    _, firsts, repeats = np.unique(
        np.column_stack([checksums, classes]), axis=0, return_index=True, return_inverse=True
    )
    numbers = firsts[repeats.ravel()]
    for one, other, distances in _near_pairs(hashes):
        is_link = (classes[one] == classes[other]) & (distances <= np.minimum(reach[one], reach[other]))
        links = coo_array((is_link[is_link], (numbers[one[is_link]], numbers[other[is_link]])), shape=(count, count))
        numbers = connected_components(links, directed=False)[1][numbers]
    return np.unique(numbers, return_inverse=True)[1]


def unlabelled_scene_numbers(
    hashes: np.ndarray, are_near: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """`scene_numbers` without labels, in the order of the scenes' first images. `are_near` must confirm each pair."""
    count = len(hashes)
    numbers = np.arange(count)
    refuted = np.zeros(count, int)
    for one, other, distances in _near_pairs(hashes):
        is_open = (one < other) & (distances <= SCENE) & (numbers[one] != numbers[other]) & (refuted[one] < _TRIES)
        pairs = np.stack([one, other])[:, is_open]
        is_link = np.concatenate([are_near(*part) for part in np.array_split(pairs, 1 + is_open.sum() // 4096, axis=1)])
        refuted += np.bincount(pairs[0, ~is_link], minlength=count)
        links = coo_array((is_link[is_link], tuple(numbers[pairs[:, is_link]])), shape=(count, count))
        numbers = connected_components(links, directed=False)[1][numbers]
    _, firsts, numbers = np.unique(numbers, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[numbers]


def originals(hashes: np.ndarray, candidates: np.ndarray, within: int) -> np.ndarray:
    """For each of the `hashes`, the one candidate that is `within` so many bits and far nearer than the rest, or -1."""
    count = len(hashes)
    nearest = np.full((2, count), 8 * HASH_BYTES * len(candidates))  # the best two, as distance × candidates + index
    if len(candidates) == 0:
        return np.full(count, -1)
    for one, other, distances in _near_pairs(np.concatenate([hashes, candidates])):
        is_across = (one < count) & (other >= count)
        rows = np.concatenate([np.arange(count), one[is_across]])
        found = np.concatenate([nearest[0], distances[is_across] * len(candidates) + other[is_across] - count])
        np.minimum.at(nearest[0], rows, found)
        is_second = found > nearest[0, rows]
        np.minimum.at(nearest[1], rows[is_second], found[is_second])
    (best, second), (index, _) = np.divmod(nearest, len(candidates))
    return np.where(best <= np.minimum(within, _reach(second)), index, -1)


def _reach(rival: np.ndarray) -> np.ndarray:
    """A match must be far nearer than its nearest `rival`, or the hash does not show what tells the pictures apart."""
    return (rival - 8) / 2.5


def _near_pairs(hashes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Pairs of indices, both ways round, with their distances in bits. Nearly all near pairs are among them.

    The hashes are sorted by their bits from each byte on, and neighbours are compared. Near ones begin alike in some
    of these orders, and the time stays linear however many are alike.
    """
    words = np.ascontiguousarray(hashes).view(np.uint64)
    for start in range(HASH_BYTES):
        keys = hashes.take(range(start, start + 8), axis=1, mode="wrap").view(">u8")
        order = keys.ravel().argsort(kind="stable")
        ordered = words[order].T.copy()  # [words, images]
        steps = range(1, _NEIGHBOURS + 1)
        earlier = np.concatenate([order[:-step] for step in steps])
        later = np.concatenate([order[step:] for step in steps])
        differences = [
            np.bitwise_count(ordered[:, step:] ^ ordered[:, :-step]).sum(axis=0, dtype=int) for step in steps
        ]
        yield np.concatenate([earlier, later]), np.concatenate([later, earlier]), np.concatenate(2 * differences)
