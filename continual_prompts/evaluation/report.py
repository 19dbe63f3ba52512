"""What an evaluation found."""

from dataclasses import dataclass, field

from .comparison import Comparison


@dataclass(frozen=True)
class WrongAnswer:
    """An image that the model got wrong.

    Attributes:
        file: Its path, or its place in the data if it has none.
        row: Its place in the data, from 0.
        label: Its class, by the data.
        answer: The model's.
        score: Of that answer.

    Example:
        ```python
        for error in report.errors:
            print(error.file, error.label, error.answer)
        ```
    """

    file: str
    row: int
    label: str
    answer: str
    score: float


@dataclass(frozen=True)
class Confusion:
    """How often one class was taken for another.

    Attributes:
        label: The class of the images.
        answer: The class that they were taken for.
        images: How many.

    Example:
        ```python
        worst = report.confusions[0]
        print(f"{worst.images} of {worst.label} were taken for {worst.answer}")
        ```
    """

    label: str
    answer: str
    images: int


@dataclass(frozen=True)
class Coverage:
    """What a threshold leaves of the answers.

    Attributes:
        threshold: The least score that gets a label.
        coverage: The share of the images that get one.
        error: The share of those labels that are wrong.

    Example:
        ```python
        print([point.coverage for point in report.coverage_curve if point.error <= 0.02])
        ```
    """

    threshold: float
    coverage: float
    error: float


@dataclass(frozen=True)
class EvaluationReport:
    """What `ContinualModel.evaluate` found. Accuracies are from 0 to 1, and no threshold applies to them.

    Attributes:
        accuracy: Over all `images`.
        images: Those of the classes that the model knows. Only the first image of each scene counts.
        per_class: Each class's accuracy. Classes without images are absent.
        per_task: Over all images of each task's classes, wherever they came from. All classes still compete.
        per_classifier: Of each of the method's partial classifiers alone, if it has any.
        images_per_class: The counts behind `per_class`.
        unknown_classes: In the data but not in the model. Their images are left out.
        right: The images that got the right answer.
        interval: The range that holds the true accuracy with 95% confidence.
        images_per_task: The counts behind `per_task`.
        per_group: The accuracy for each value of the column `by`.
        images_per_group: The counts behind `per_group`.
        learned_images: Of `images`, those whose scene the model has learned. They flatter it.
        repeated_images: Left out, as further copies or frames of a scene.
        errors: Every wrong image, the surest first.
        confusions: Every pair of classes that was confused, the most frequent first.
        coverage_curve: Up to 100 points, the highest threshold first.
        calibrated: Such a point for the model's own threshold, if it is calibrated. Here a label for an image of an
            untaught class counts as an error.

    Example:
        ```python
        report = trainer.evaluate("photos/held-out")
        print(report.accuracy, report.interval, report.errors[:3])
        ```
    """

    accuracy: float
    images: int
    per_class: dict[str, float]
    per_task: dict[str, float]
    per_classifier: dict[str, float]
    images_per_class: dict[str, int]
    unknown_classes: list[str]
    right: int
    interval: tuple[float, float]
    images_per_task: dict[str, int]
    per_group: dict[str, float]
    images_per_group: dict[str, int]
    # Reports are equal if their accuracies are, wherever the files lay and however the scores were rounded.
    learned_images: int = field(compare=False)
    repeated_images: int = field(compare=False)
    errors: list[WrongAnswer] = field(repr=False, compare=False)
    confusions: list[Confusion] = field(repr=False, compare=False)
    coverage_curve: list[Coverage] = field(repr=False, compare=False)
    calibrated: Coverage | None = field(compare=False)


@dataclass(frozen=True)
class Validation:
    """How a task changed the accuracy on the validation images.

    Attributes:
        before: Among the earlier classes. None if the images have none of them.
        after: Among all classes.
        comparison: Of the model before and after, as `compare` makes it. None if `before` is.

    Example:
        ```python
        validation = trainer.train_task("photos/autumn", validation="photos/held-out").validation
        print(validation.after.accuracy, validation.changes)
        ```
    """

    before: EvaluationReport | None
    after: EvaluationReport
    comparison: Comparison | None = field(default=None, compare=False)

    @property
    def earlier(self) -> Comparison | None:
        """The `comparison` over the images of the earlier classes."""
        return self.comparison and (self.comparison.shared or self.comparison)

    @property
    def changes(self) -> dict[str, float]:
        """Of each earlier class, in percentage points, worst first."""
        return self.earlier.changes if self.earlier else {}
