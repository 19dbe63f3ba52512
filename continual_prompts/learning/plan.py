"""What a task will teach. It is worked out once, before anything is encoded."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..data.images.scenes import as_array, scene_numbers
from ..data.labelled import LabelledImages
from ..state import known_images
from ..state.model_state import ModelState
from ..state.task import ids_of

LEAST_IMAGES = 32  # new ones; with fewer, neither the drift nor the gain can be measured
HELD_OUT_SHARE = 1 / 8
HELD_OUT_RANGE = (8, 200)  # scenes


@dataclass(frozen=True, kw_only=True)
class TaskPlan:
    """What `ContinualTrainer.train_task` would do with some data. That call takes it in place of the data.

    Attributes:
        new_classes: Those that the model does not have.
        returning_classes: Those that it has, and that get more images.
        images: Those that are new.
        known_images: Those that it has learned under the same label, and that do not count again.

    Example:
        ```python
        plan = trainer.plan_task("photos/autumn")
        if plan.new_classes:
            trainer.train_task(plan)
        ```
    """

    new_classes: list[str]
    returning_classes: list[str]
    images: int
    known_images: int
    before: ModelState = field(repr=False)
    given: LabelledImages = field(repr=False)
    taught: LabelledImages = field(repr=False)  # those that the task sees; the tensors have an entry for each
    labels: Tensor = field(repr=False)  # among the model's classes, with the new ones after them
    is_new: Tensor = field(repr=False)

    @classmethod
    def of(cls, before: ModelState, given: LabelledImages, *, sees_known: bool) -> Self:
        """A task `sees_known` images too where all the classes that were given must compete in its training."""
        known = set(before.class_names)
        before.refuse_rivals(given.class_names)
        is_new = torch.tensor(known_images.new_among(given, before, or_copies=True))
        new = given.where(is_new.tolist())
        taught = given if sees_known else new
        return cls(
            new_classes=[name for name in new.class_names if name not in known],
            returning_classes=[name for name in new.class_names if name in known],
            images=len(new),
            known_images=len(given) - len(new),
            before=before,
            given=given,
            taught=taught,
            labels=ids_of(taught.labels, dict.fromkeys([*before.class_names, *taught.class_names])),
            is_new=is_new if sees_known else is_new[is_new],
        )

    @cached_property
    def is_held_out(self) -> Tensor:
        """The whole scenes that would judge an adaptation, spread over the classes. None in too small a task."""
        images = self.taught
        classes = len(images.class_names)
        if classes == 1 or self.images < max(LEAST_IMAGES, 2 * classes):
            return torch.zeros_like(self.is_new)
        numbers = torch.from_numpy(scene_numbers(as_array(images.perceptual_hashes), images.checksums, images.labels))
        sizes = numbers.bincount()
        scene_labels = torch.zeros_like(sizes).scatter(0, numbers, self.labels)
        by_size = sizes.argsort(descending=True, stable=True)
        ordered, places = scene_labels[by_size].sort(stable=True)
        spare = by_size[places][1:][ordered[1:] == ordered[:-1]]  # each class keeps its largest scene
        least, most = HELD_OUT_RANGE
        count = min(max(round(HELD_OUT_SHARE * len(sizes)), least), most, len(sizes) // 2, len(spare))
        chosen = spare[((torch.arange(count) + 0.5) * len(spare) / max(1, count)).long()]
        return torch.isin(numbers, chosen)
