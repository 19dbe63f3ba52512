"""The images that do not train, but judge whether a task's change to the features helps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..classifiers.gaussian import Gaussians
from ..classifiers.moments import Moments
from ..data.images.scenes import as_array, scene_numbers
from ..data.passes import TaskData

LEAST_IMAGES = 32  # new ones; with fewer, neither the drift nor the gain can be measured
HELD_OUT_SHARE = 1 / 8
HELD_OUT_RANGE = (8, 200)  # scenes


def held_out_images(data: TaskData) -> Tensor:
    """A mask of whole scenes, spread evenly over the classes. It is empty if the task is too small to adapt to."""
    images = data.images
    classes = len(images.class_names)
    if classes == 1 or data.is_new.sum() < max(LEAST_IMAGES, 2 * classes):
        return torch.zeros_like(data.is_new)
    numbers = torch.from_numpy(scene_numbers(as_array(images.perceptual_hashes), images.checksums, images.labels))
    sizes = numbers.bincount()
    scene_labels = torch.zeros_like(sizes).scatter(0, numbers, data.labels)
    by_size = sizes.argsort(descending=True, stable=True)
    ordered, places = scene_labels[by_size].sort(stable=True)
    spare = by_size[places][1:][ordered[1:] == ordered[:-1]]  # each class keeps its largest scene
    least, most = HELD_OUT_RANGE
    count = min(max(round(HELD_OUT_SHARE * len(sizes)), least), most, len(sizes) // 2, len(spare))
    chosen = spare[((torch.arange(count) + 0.5) * len(spare) / max(1, count)).long()]
    return torch.isin(numbers, chosen)


def helps(before: Tensor, after: Tensor, labels: Tensor, held_out: Tensor) -> bool:
    """Whether the features `after` tell a task's `held_out` images apart better than those `before`."""
    _, own_labels = labels.unique(return_inverse=True)
    gains = _margins(after, own_labels, held_out) - _margins(before, own_labels, held_out)
    return bool(gains.sum() > 0)


def _margins(features: Tensor, labels: Tensor, held_out: Tensor) -> Tensor:
    """For each held-out image, how much further the nearest wrong class is than its own, as a log ratio.

    Accuracy would not do: a few dozen images are often all right, both before and after.
    """
    features = F.normalize(features)
    gaussians = Gaussians.solve(Moments.of(features[~held_out], labels[~held_out], int(labels.max()) + 1))
    whitened = (features[held_out] - gaussians.centre) @ gaussians.whitening
    log_distances = torch.cdist(whitened, gaussians.means).clamp(min=1e-6).log()
    own = labels[held_out].unsqueeze(1)
    return log_distances.scatter(1, own, torch.inf).amin(dim=1) - log_distances.gather(1, own).squeeze(1)
