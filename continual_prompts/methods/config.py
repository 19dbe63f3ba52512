"""The settings that every method has."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

from ..backbones.backbone import Backbone
from ..data.images.preprocessing import Augmentation, check_pixel_range
from ..utils.settings import Count, Fraction, Index, Settings

ClassifierName = Literal["gaussian", "statistics", "paper"]

SECOND_PASS_THRESHOLD = 0.7
LEAST_EDGE_TO_GLANCE = 14  # patches. Of a smaller image, a glance settles too few to pay for itself.


@dataclass(kw_only=True)
class MethodConfig(Settings):
    """Base of all method configs.

    Attributes:
        image_size: The edge of the backbone's input in pixels. By default, the processor's output size.
        center_crop: By default a wide or tall image keeps its whole length, and only the processor's margin is cut.
            True cuts out the centre square as the processor does, and False resizes the whole frame.
        pixel_range: The levels that become black and white in pictures of more than 8 bits, such as (0, 4095) for a
            12-bit camera that writes 16-bit files. By default, all that the file's depth can hold.
        lora_rank: Above 0, a LoRA of this rank adapts the backbone to your images.
        adapt_every_task: Whether every task adapts the features, while earlier classes' statistics follow them.
            Otherwise only the first task trains a LoRA. It needs classifier="gaussian", and is RainbowPrompt's default.
        patch_features: Whether the classifier also reads the image's centre, small details and layout from the
            inner layers' patches. It needs classifier="gaussian", and is RainbowPrompt's default.
        glance_size: Every image is first judged at this smaller edge, and only an unsure one at `image_size`.
            0 is no glance. The presets' method and RainbowPrompt default to half of an edge of 14 patches or more.
        classifier: "paper" is the method's own. "gaussian" and "statistics", a ridge regression, choose among all
            classes from class statistics, and take the next three settings.
        priors: "uniform" treats all classes as equally likely, and "empirical" favours those with more images.
        projection_size: The number of random features of "statistics". By default 8 times the feature size, and at
            most 4,096.
        second_pass_threshold: An image whose top score is lower gets a second look: 0 is never and 1 is always.
            By default 0.7. A model that glances chooses its own, by how much the second look helps.

    Raises:
        ValueError: If a setting, of this config or of any method's, has the wrong type or is out of its range.

    Example:
        ```python
        config = RainbowPromptConfig(image_size=112, priors="empirical")
        ```
    """

    adjustable: ClassVar[tuple[str, ...]] = ("second_pass_threshold",)  # what may change after the first task

    image_size: Count | None = None
    center_crop: bool | None = None
    pixel_range: tuple[float, ...] | None = None
    lora_rank: Index | None = 0
    adapt_every_task: bool | None = None
    patch_features: bool | None = None
    glance_size: Index | None = None
    classifier: ClassifierName = "paper"
    priors: Literal["uniform", "empirical"] = "uniform"
    projection_size: Index | None = None
    second_pass_threshold: Fraction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_pixel_range(self.pixel_range)
        for name in ("adapt_every_task", "patch_features"):
            if getattr(self, name) and self.classifier != "gaussian":
                raise ValueError(f'{name} needs classifier="gaussian". With another classifier, leave it out.')

    def resolved(self, backbone: Backbone) -> Self:
        """A copy with a value for each setting that was left to the library. A model's config is made once, here."""
        projection_size = min(8 * backbone.image.feature_size, 4096) if self.classifier == "statistics" else None
        usual = {"adapt_every_task": False, "patch_features": False, "glance_size": 0}
        defaults: dict[str, Any] = usual | {"projection_size": projection_size} | self.defaults(backbone)
        glances = defaults["glance_size"] if self.glance_size is None else self.glance_size
        defaults["second_pass_threshold"] = None if glances else SECOND_PASS_THRESHOLD
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    def defaults(self, backbone: Backbone) -> dict[str, Any]:
        """For a method's settings that are None unless they are given, and depend on the base or on each other."""
        return {}

    def usual_glance_size(self, backbone: Backbone) -> int:
        """For a method that adapts to every task, unless it is told not to."""
        if self.adapt_every_task is False or not backbone.image.depth:
            return 0
        edge = (self.image_size or 0) // backbone.image.patch_size
        return edge // 2 * backbone.image.patch_size if edge >= LEAST_EDGE_TO_GLANCE else 0

    def check_base(self, backbone: Backbone) -> None:
        """Raise a `ValueError` if these settings, once resolved, do not suit the base."""

    @property
    def uses_own_classifier(self) -> bool:
        return self.classifier == "paper"


@dataclass(kw_only=True)
class PoolConfig(MethodConfig):
    """Base of the configs of methods in which each image selects a few prompts from a pool."""

    pool_size: Count = 10
    selected: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.selected > self.pool_size:
            raise ValueError(f"selected must be at most pool_size, {self.pool_size}, not {self.selected}.")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a method trains, where the user's `TrainingConfig` does not say.

    Attributes:
        epochs: Passes over a task. A small task gets more, to reach `min_steps`, and a large one stops at `max_steps`.
        min_steps: The fewest optimiser steps for a task.
        max_steps: The most, if there is a limit.
        wanted_steps: A task with fewer steps gets up to twice the epochs, to reach these.
        batch_size: Images in each forward pass of each process.
        optimizer: "adam", or "sgd" with a momentum of 0.9.
        learning_rate: The highest rate.
        rate_batch_size: If set, the rate is meant for a step of so many images, and scales with the step's size.
        weight_decay: The optimiser's.
        max_grad_norm: The gradient's norm is clipped to this, if it is set.
        augmentation: "none", "flip" (left to right), "zoom" (a random resized crop), or "crop" for both.

    Example:
        ```python
        recipe = Recipe(epochs=10, learning_rate=0.01)
        ```
    """

    epochs: int = 4
    min_steps: int = 30
    max_steps: int | None = None
    wanted_steps: int = 0
    batch_size: int = 16
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: float = 0.002
    rate_batch_size: int | None = None
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    augmentation: Augmentation = "none"  # a flip would make classes alike that mirror each other, such as b and d


def adapting_recipe(*, is_first: bool) -> Recipe:
    """For a model that adapts to every task. The first change counts most, so it is worth more steps."""
    return Recipe(min_steps=30 if is_first else 15, max_steps=2000, wanted_steps=128 if is_first else 0)
