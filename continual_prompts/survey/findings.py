"""What a survey finds, and the steps that lead to it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..classifiers.gaussian import MEAN_SHRINKAGE, Gaussians
from ..data.images.inputs import ImageSource
from ..data.images.preprocessing import Preprocessing
from ..data.images.scenes import unlabelled_scene_numbers
from ..predicting.predictor import Predictor
from .clusters import Clusters, embedded, refined_ids, ward_ids
from .heap import Heap, gaussians_of
from .novelty import LEAST_GROUP, SUSPECT, Verdicts, verdicts
from .picks import covering

MAX_IMAGES = 200_000
SAMPLE = 6000  # scenes, at most, are compared with each other, and the picks are among them
SAME_SCENE = 0.25  # of the mean squared distance between two of the heap's features
LEAST_SPREAD = 0.3  # for each whitened dimension: about half of that within a class
SAME_CLASS = 0.35  # of the spacing
USUAL_SPACING = 0.7  # these two are in units of an image's spread about its class
WIDEST_SPACING = 3.0


@dataclass(frozen=True, kw_only=True)
class Survey:
    """What `ContinualModel.survey` found. A position is an image's index among those that were given.

    Attributes:
        known: The class of each image that is surely of a known one, by its position.
        groups: For each group that looks like one new class, its positions, with the most typical first.
            The clearest groups come first.
        to_label: The images that are most worth labelling, best first. No two show one scene.
        copies: For each scene that has several images, such as copies or a burst, their positions, sharpest first.
        drifted: The known classes that now look different from what was learned.
        drifted_images: For each of those, the positions that show it.
        nearest_classes: For each group, the known class that is most like it, if the model has any.
        unreadable: The positions that were skipped. A warning names each.
        class_names: The model's.
        images: What was surveyed, by position. A folder or a list file has become its images' paths.

    Example:
        ```python
        survey = model.survey("photos/held-out", budget=5)
        print(len(survey.known), [len(group) for group in survey.groups])
        print([survey.images[position] for position in survey.to_label])
        ```
    """

    known: dict[int, str]
    groups: list[list[int]]
    to_label: list[int]
    copies: list[list[int]]
    drifted: list[str]
    drifted_images: list[list[int]]
    nearest_classes: list[str | None]
    unreadable: list[int]
    class_names: list[str] = field(repr=False)
    images: Sequence[ImageSource] = field(repr=False, compare=False)


def survey(predictor: Predictor, preprocessing: Preprocessing, images: Sequence[ImageSource], budget: int) -> Survey:
    if not len(images):
        raise ValueError("No image was given.")
    if len(images) > MAX_IMAGES:
        raise ValueError(f"A survey takes at most {MAX_IMAGES:,} images, and these are {len(images):,}. Give a part.")
    if budget > SAMPLE:
        raise ValueError(f"budget must be at most {SAMPLE:,} images, not {budget:,}.")
    gaussians = gaussians_of(predictor)
    heap = Heap.read(predictor, preprocessing, images)
    return findings(heap, gaussians, list(predictor.state.class_names), images, budget)


def findings(
    heap: Heap, gaussians: Gaussians | None, class_names: list[str], images: Sequence[ImageSource], budget: int
) -> Survey:
    known = _KnownClasses(gaussians, heap.features.shape[1])
    scenes = _scenes(heap, is_whitened=gaussians is not None)
    sharpest_first = np.argsort(-heap.sharpness, kind="stable")
    firsts = torch.from_numpy(sharpest_first[np.unique(scenes[sharpest_first], return_index=True)[1]])  # stand for them
    features = heap.features if len(firsts) == len(scenes) else heap.features[firsts]
    sample = _sample(heap.answers[firsts] >= 0)
    points = embedded(features, sample, known.means)
    ids = refined_ids(features, sample, ward_ids(points[sample]), known.means, known.counts)
    clusters = Clusters.of(features, ids)
    # A few very unlike classes must not set the standard of how far apart classes are.
    spacing = min(known.spacing or math.inf, USUAL_SPACING * clusters.spread)
    clusters = clusters.joined(features, SAME_CLASS * min(known.spacing or spacing, WIDEST_SPACING * clusters.spread))
    judged = verdicts(clusters, known.means, known.counts, spacing)

    members = _members(heap.positions, clusters.ids, points, scenes)
    nearest = [class_names[known.ids[place]] if place >= 0 else None for place in judged.class_ids.tolist()]
    clearness = clusters.sizes.sqrt() * judged.novelty.clamp(max=2)
    new = [one for one in clearness.argsort(descending=True, stable=True).tolist() if judged.is_new[one]]
    drifted = {str(nearest[one]): members[one] for one in judged.has_drifted.nonzero().flatten().tolist()}
    answers = heap.answers.where(_agrees(heap.answers, clusters.ids[scenes], clusters, judged, known.ids), -1)
    picks = covering(points[sample], (answers[firsts][sample] >= 0).float(), budget)
    positions = heap.positions.tolist()
    by_scene = _by_owner(heap.positions[sharpest_first].tolist(), scenes[sharpest_first].tolist())
    return Survey(
        known={at: class_names[answer] for at, answer in zip(positions, answers.tolist(), strict=True) if answer >= 0},
        groups=[members[one] for one in new],
        to_label=heap.positions[firsts[sample[picks]]].tolist(),
        copies=sorted(one for one in by_scene.values() if len(one) > 1),
        drifted=list(drifted),
        drifted_images=list(drifted.values()),
        nearest_classes=[nearest[one] for one in new],
        unreadable=sorted(set(range(len(images))).difference(positions)),
        class_names=class_names,
        images=images,
    )


class _KnownClasses:
    """Those that have images, in the whitened features."""

    def __init__(self, gaussians: Gaussians | None, size: int) -> None:
        counts = gaussians.counts.cpu() if gaussians else torch.empty(0)
        self.ids = counts.nonzero().flatten()
        self.counts = counts[self.ids]
        self.means = gaussians.means.cpu()[self.ids] / (1 - MEAN_SHRINKAGE) if gaussians else torch.empty(0, size)
        self.spacing = float(gaussians.spacing) if gaussians and len(self.ids) > 1 else None


def _scenes(heap: Heap, *, is_whitened: bool) -> Tensor:
    """A number for each image, in the order of the scenes' first images.

    Its features must be near too, or all the pictures of a fixed camera would be one scene.
    """
    sample = heap.features[:: 1 + len(heap.features) // SAMPLE].float()
    least_spread = LEAST_SPREAD * sample.shape[1] if is_whitened else 1e-4  # for a heap that is all one scene
    reach = SAME_SCENE * 2 * max(least_spread, float(sample.var(dim=0, correction=0).sum()))

    def are_near(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        return ((heap.features[ones].float() - heap.features[others]).square().sum(dim=1) <= reach).numpy()

    return torch.from_numpy(unlabelled_scene_numbers(heap.hashes, are_near))


def _sample(is_sure: Tensor) -> Tensor:
    """Evenly spread scenes. Those of which the model is unsure get at least half of the places, if they need them."""
    sure, unsure = is_sure.nonzero().flatten(), (~is_sure).nonzero().flatten()

    def spread(rows: Tensor, most: int) -> Tensor:
        if len(rows) <= most:
            return rows
        borders = torch.arange(most + 1) * len(rows) // most
        # One at random from each stretch: a fixed stride would miss most classes of a heap that takes them in turns.
        draws = torch.randint(2**31, (most,), generator=torch.Generator().manual_seed(0))
        return rows[borders[:-1] + draws % borders.diff()]

    unsure = spread(unsure, max(SAMPLE // 2, SAMPLE - len(sure)))
    return torch.cat([unsure, spread(sure, SAMPLE - len(unsure))]).sort().values


def _members(positions: Tensor, ids: Tensor, points: Tensor, scenes: Tensor) -> dict[int, list[int]]:
    """Each cluster's positions, with those nearest to its centre first. `ids` and `points` are of the scenes."""
    centres = F.normalize(torch.zeros(int(ids.max()) + 1, points.shape[1]).index_add_(0, ids, points))
    order = (points * centres[ids]).sum(dim=1)[scenes].argsort(descending=True, stable=True)
    return _by_owner(positions[order].tolist(), ids[scenes][order].tolist())


def _agrees(answers: Tensor, ids: Tensor, clusters: Clusters, judged: Verdicts, class_ids: Tensor) -> Tensor:
    """Whether each image's cluster, which `ids` gives, bears out its answer. One that is too small cannot object."""
    nearest = F.pad(class_ids, (0, 1), value=-1)[judged.class_ids]
    is_plain = ~judged.is_new & (judged.novelty <= SUSPECT + 1 / clusters.sizes)  # a small one's is noisy
    return (is_plain[ids] & (nearest[ids] == answers)) | (clusters.sizes[ids] < LEAST_GROUP)


def _by_owner(items: Sequence[int], owners: Sequence[int]) -> dict[int, list[int]]:
    owned = defaultdict(list)
    for item, owner in zip(items, owners, strict=True):
        owned[owner].append(item)
    return owned
