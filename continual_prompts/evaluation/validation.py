"""Comparing a model before and after a task, so that the task cannot cost the earlier classes unnoticed."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..data.labelled import LabelledImages
from ..data.names import refuse_lookalikes
from ..utils.settings import Weight, checked
from .report import EvaluationReport


@dataclass(frozen=True)
class Validation:
    """How a task changed the accuracy on the validation images.

    Attributes:
        before: Among the earlier classes. None if the images have none of them.
        after: Among all classes.

    Example:
        ```python
        validation = trainer.train_task("photos/autumn", validation="photos/held-out").validation
        print(validation.after.accuracy, validation.changes)
        ```
    """

    before: EvaluationReport | None
    after: EvaluationReport

    @property
    def changes(self) -> dict[str, float]:
        """Of each earlier class, in percentage points, worst first."""
        before = self.before.per_class if self.before else {}
        changes = {name: round(100 * (self.after.per_class[name] - old), 6) for name, old in before.items()}
        return dict(sorted(changes.items(), key=lambda change: change[1]))


def check_validation(
    images: LabelledImages | None, earlier: Sequence[str], taught: Sequence[str], max_drop: float | None
) -> None:
    """Whatever would stop the comparison after training must stop us before it."""
    checked("max_drop", max_drop, Weight | None)
    if images is None:
        if max_drop is not None:
            raise ValueError("--max-drop needs --validation, or max_drop validation=, on which to measure the drop.")
        return
    refuse_lookalikes(images.class_names, known=[*earlier, *taught])
    if set(images.class_names).isdisjoint([*earlier, *taught]):
        raise ValueError("The validation data has none of the model's classes, nor of the new task's.")
    if max_drop is not None and earlier and set(images.class_names).isdisjoint(earlier):
        raise ValueError("--max-drop guards the earlier classes, and the validation data has none of them.")
