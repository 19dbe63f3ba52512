"""Which answers a calibrated model stands by."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..utils.settings import Count, Fraction, Settings

if TYPE_CHECKING:
    from torch import Tensor

STALE = (
    "The model has changed since it was calibrated. It still withholds labels by the same limits, "
    "but their error rate is no longer promised. Calibrate it again."
)


@dataclass(kw_only=True)
class Acceptance(Settings):
    """The result of calibrating.

    Attributes:
        score: The least score that is accepted.
        distance: The furthest that an image may lie from the classes.
        max_error: The share of accepted answers that may be wrong.
        coverage: The share of the `images` that was accepted when calibrating.
        second_pass_threshold: The model's at that time, on which its scores depend.
        is_stale: Whether the model has changed since. The limits still apply then, without the promise.
    """

    score: Fraction
    distance: float
    max_error: Fraction
    coverage: Fraction
    images: Count
    second_pass_threshold: Fraction | None
    is_stale: bool = False

    def accepts(self, scores: "Tensor", distances: "Tensor") -> "Tensor":
        return (scores >= self.score) & (distances <= self.distance)

    def holds_for(self, second_pass_threshold: float | None) -> bool:
        return not self.is_stale and self.second_pass_threshold == second_pass_threshold
