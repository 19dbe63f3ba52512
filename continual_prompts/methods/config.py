"""The settings that every method has."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from ..data.preprocessing import Augmentation
from ..utils.settings import Count, Fraction, Index, Settings

Classifier = Literal["statistics", "paper"]


@dataclass(kw_only=True)
class MethodConfig(Settings):
    """Base of all method configs.

    Attributes:
        image_size: The edge of the backbone's input in pixels. By default, the processor's output size.
        center_crop: False resizes the whole frame, even if the processor would cut out its centre.
        lora_rank: Above 0, a LoRA of this rank is trained with the first task and frozen afterwards.
        classifier: "paper" is the method's own. "statistics" chooses among all classes from class statistics,
            and takes the next three settings.
        priors: "uniform" treats all classes as equally likely, and "empirical" favours those with more images.
        projection_size: The number of random features. By default 8 times the feature size, and at most 4,096.
        second_pass_threshold: An image whose top score is lower gets a second look: 0 is never and 1 is always.
    """

    adjustable: ClassVar[tuple[str, ...]] = ("second_pass_threshold",)  # what may change after the first task

    image_size: Count | None = None
    center_crop: bool = True
    lora_rank: Index | None = 0
    classifier: Classifier = "paper"
    priors: Literal["uniform", "empirical"] = "uniform"
    projection_size: Index | None = None
    second_pass_threshold: Fraction = 0.7

    @property
    def uses_own_classifier(self) -> bool:
        return self.classifier == "paper"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a method trains, where the user does not say. The epochs are stretched or cut to fit the steps."""

    epochs: int = 4
    min_steps: int = 30
    max_steps: int | None = None
    batch_size: int = 16
    optimizer: Literal["adam", "sgd"] = "adam"  # SGD has a momentum of 0.9
    learning_rate: float = 0.002
    rate_batch_size: int | None = None  # if set, the rate is for a step of so many images, and scales with the step
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    augmentation: Augmentation = "flip"
