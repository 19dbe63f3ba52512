"""How far a task may change the features that all tasks share, and whether its change is kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..classifiers.gaussian import Gaussians
from ..classifiers.moments import Moments
from ..data.images.scenes import as_array, scene_numbers
from ..data.passes import TaskImages
from ..methods.base import Method
from ..predicting.predictor import Predictor
from ..state.task import Task

Outcome = Literal["adapted", "too small", "no gain"]

EXPLANATIONS: dict[Outcome, str] = {
    "adapted": "It adapted the features, which helped on its own held-out images.",
    "too small": "It is too small to adapt the features safely, so they stay as they were.",
    "no gain": "Adapting the features did not help on its held-out images, so they stay as they were.",
}

DISTILLATION = 2.0
BROAD_TASK = 8  # classes; left to itself, a narrower task flattens all that does not tell its own classes apart
HELD_OUT_SHARE = 1 / 8
HELD_OUT_RANGE = (8, 200)  # scenes


@dataclass(frozen=True)
class Adaptation:
    """One task's part in the features.

    Attributes:
        share: Of the trained change, that is kept. It falls as the model learns, since the features serve all tasks.
        distillation: The weight of the loss that keeps each image's feature near to what it was.
        earlier_features: From pixel values to the features before the task.
    """

    share: float
    distillation: float
    earlier_features: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, method: Method[Any], task: Task) -> Self:
        """For `task`, which `method` has yet to learn."""
        earlier_images = sum(earlier.images for earlier in method.state.tasks)
        novelty = task.images / (task.images + earlier_images)
        breadth = len(task.class_names) / BROAD_TASK
        share = min(novelty, breadth)
        return cls(share, DISTILLATION * (1 - share), Predictor(method).queries)

    def loss(self, features: Tensor, earlier: Tensor) -> Tensor:
        return self.distillation * (1 - F.cosine_similarity(features, earlier)).mean()


def held_out_count(scenes: int, classes: int) -> int:
    least, most = HELD_OUT_RANGE
    return min(max(round(HELD_OUT_SHARE * scenes), least), most, scenes // 2, scenes - classes)


def held_out_images(data: TaskImages) -> Tensor:
    """A mask of the images that do not train, but judge the result: whole scenes, spread evenly over the classes."""
    images = data.images
    numbers = torch.from_numpy(scene_numbers(as_array(images.perceptual_hashes), images.checksums, images.labels))
    sizes = numbers.bincount()
    scene_labels = torch.zeros_like(sizes).scatter(0, numbers, data.labels)
    by_size = sizes.argsort(descending=True, stable=True)
    ordered, places = scene_labels[by_size].sort(stable=True)
    spare = by_size[places][1:][ordered[1:] == ordered[:-1]]  # each class keeps its largest scene
    count = held_out_count(len(sizes), len(data.labels.unique()))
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
