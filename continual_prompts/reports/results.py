"""What a benchmark found: methods, their runs, and each run's stages."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The seconds that some work took, and those that plain forwards of as many images take."""

    seconds: float
    plain_seconds: float


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a task was learned."""

    recipe: dict[str, Any]
    epochs: float
    dtype: str
    processes: int


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A model's scores on the test images of all classes taught so far."""

    accuracy: float
    per_task: list[float]
    per_class_mean: float
    per_classifier: dict[str, float]
    per_dataset: dict[str, float]
    calibration_error: float
    right_task: float
    task_confusion: list[list[int]]  # [true task][picked task]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One task of a run, and the measures after it."""

    facts: dict[str, Any]  # the task's report and `Method.describe_task`, whose keys any method may add to
    training: Training
    learning: Timing | None  # unknown for a task that went on from a checkpoint
    evaluation: Evaluation
    is_halfway: bool
    unknown_auroc: float | None  # only halfway, and only if some classes are still to come
    prediction: Timing
    batch_voting: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """The flat form in stages.json and results.json."""
        values = self.facts | asdict(self.training)
        if self.learning is not None:
            values["learning"] = asdict(self.learning)
        values |= asdict(self.evaluation)
        if self.is_halfway:
            values["unknown_auroc"] = self.unknown_auroc
        values["prediction"] = asdict(self.prediction)
        if self.batch_voting is not None:
            values["batch_voting"] = self.batch_voting
        return values

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        rest = dict(values)
        training = {field.name: rest.pop(field.name) for field in fields(Training)}
        evaluation = {field.name: rest.pop(field.name) for field in fields(Evaluation)}
        learning = rest.pop("learning", None)
        prediction = rest.pop("prediction")
        unknown_auroc = rest.pop("unknown_auroc", None)
        batch_voting = rest.pop("batch_voting", None)
        return cls(
            facts=rest,
            training=Training(**training),
            learning=Timing(**learning) if learning else None,
            evaluation=Evaluation(**evaluation),
            is_halfway="unknown_auroc" in values,
            unknown_auroc=unknown_auroc,
            prediction=Timing(**prediction),
            batch_voting=batch_voting,
        )


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """One model, taught one scenario."""

    folder: str  # within the folder of results
    base_name: str | None
    base_revision: str | None
    config: dict[str, Any]
    training: dict[str, Any]
    task_bytes: list[int]
    shared_bytes: int
    training_bytes: int
    stages: list[Stage]


@dataclass(frozen=True, kw_only=True)
class Measures:
    """All from 0 to 1, or differences of such. What does not apply to the run is None or empty."""

    final_accuracy: float
    per_class_mean: float
    calibration_error: float
    per_dataset: dict[str, float]
    mean_accuracy: float | None = None
    forgetting: float | None = None
    right_task: float | None = None
    unknown_auroc: float | None = None
    batch_voting: float | None = None
    forward_transfer: float | None = None
    backward_transfer: float | None = None


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Times are in units of F, a plain forward of the base model."""

    epochs: float
    learning: float | None  # over all tasks that were timed
    prediction: float | None  # after the last task
    bytes_per_task: float
    shared_bytes: int


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """One method with one seed."""

    seed: int
    test_images: dict[str, int]  # by data set; a seed may choose other classes, and so other images
    record: RunRecord
    second_data_alone: RunRecord | None  # across data sets, to measure what the first gave the second
    measures: Measures
    costs: Costs

    @property
    def stages(self) -> list[Stage]:
        return self.record.stages


@dataclass(frozen=True, kw_only=True)
class MethodResult:
    """One row of the tables, with a run for each seed."""

    name: str
    method: str
    classifier: str
    joint: bool
    runs: list[RunResult]


@dataclass(frozen=True, kw_only=True)
class Results:
    recipe: dict[str, Any]
    environment: dict[str, Any]
    methods: list[MethodResult]
