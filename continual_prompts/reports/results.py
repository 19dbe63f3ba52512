"""What a benchmark found, under the keys of results.json and stages.json, which are a released format."""

import statistics
from collections import defaultdict
from typing import Any

from pydantic import BaseModel, computed_field

Figures = dict[str, Any]  # numbers by their column's label, in the columns' order


class Timing(BaseModel):
    """The seconds that some work took, and those that plain forwards of as many images take."""

    seconds: float
    plain_seconds: float


class Stage(BaseModel, extra="allow"):
    """One task of a run, and the scores after it, on the test images of all classes taught so far.

    Its further fields are the task's report, and whatever `Method.describe_task` tells.
    """

    recipe: dict[str, Any]
    epochs: float
    dtype: str
    processes: int
    learning: Timing | None = None  # unknown for a task that went on from a checkpoint
    accuracy: float
    per_task: list[float]
    per_class_mean: float
    per_classifier: dict[str, float]
    per_dataset: dict[str, float]
    calibration_error: float
    right_task: float
    task_confusion: list[list[int]]  # [true task][picked task]
    unknown_auroc: float | None = None  # only halfway, and only if some classes are still to come
    prediction: Timing
    batch_voting: float | None = None


class RunRecord(BaseModel):
    """One model, taught one scenario."""

    folder: str  # within the folder of results
    base: dict[str, str | None]  # its name and revision
    config: dict[str, Any]
    training: dict[str, Any]
    task_bytes: list[int]
    shared_bytes: int
    training_bytes: int
    stages: list[Stage]


class RunResult(RunRecord):
    """One method with one seed."""

    seed: int
    test_images: dict[str, int]  # by data set; a seed may choose other classes, and so other images
    second_data_alone: RunRecord | None  # across data sets, to measure what the first gave the second
    measures: Figures
    costs: Figures


class MethodResult(BaseModel):
    """One row of the tables, with a run for each seed."""

    name: str
    method: str
    classifier: str
    joint: bool
    runs: list[RunResult]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def summary(self) -> dict[str, Any]:
        """The "mean" of each measure and cost over the runs that have it, and the standard "deviation" of several."""
        by_label = defaultdict(list)
        for run in self.runs:
            for label, value in (run.measures | run.costs).items():
                by_label[label].append(value)
        return {label: None if None in values else _spread(values) for label, values in by_label.items()}

    @property
    def base(self) -> str:
        """With the image size, since only methods that share both can be compared."""
        run = self.runs[0]
        return f"{run.base['name']} at {run.config['image_size']} px"


class BenchmarkResults(BaseModel):
    """What `run_benchmark` found. Its attributes, and theirs, are named like the keys of results.json.

    Attributes:
        recipe: The benchmark's file, with the overrides.
        environment: The versions, the device, and the numbers of threads and processes.
        methods: One for each row of the tables. Each has a `name`, a `summary` over seeds, and its `runs`.

    Example:
        ```python
        for method in results.methods:
            print(method.name, method.summary["final accuracy"]["mean"])
        ```
    """

    recipe: dict[str, Any]
    environment: dict[str, Any]
    methods: list[MethodResult]

    def to_dict(self) -> dict[str, Any]:
        """As results.json holds it."""
        return self.model_dump(exclude_unset=True)


def _spread(values: list[float]) -> dict[str, float | None]:
    return {"mean": statistics.fmean(values), "deviation": statistics.stdev(values) if len(values) > 1 else None}
