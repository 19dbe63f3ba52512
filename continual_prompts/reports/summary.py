"""From a run's stages to the figures that papers report, and their spread over seeds."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from ..utils.metrics import forgetting
from .results import Costs, Measures, RunRecord, Timing


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None  # the standard deviation, which needs several seeds

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), deviation)


def measures_of(record: RunRecord, second_data_alone: RunRecord | None, *, batch_voting: bool) -> Measures:
    stages = record.stages
    evaluations = [stage.evaluation for stage in stages]
    last = evaluations[-1]
    measures = Measures(
        final_accuracy=last.accuracy,
        per_class_mean=last.per_class_mean,
        calibration_error=last.calibration_error,
        per_dataset=last.per_dataset if len(last.per_dataset) > 1 else {},
    )
    if len(stages) > 1:
        halfway = stages[len(stages) // 2 - 1]
        measures = replace(
            measures,
            mean_accuracy=statistics.fmean(evaluation.accuracy for evaluation in evaluations),
            forgetting=forgetting([evaluation.per_task for evaluation in evaluations]),
            right_task=last.right_task,
            unknown_auroc=halfway.unknown_auroc,
            batch_voting=stages[-1].batch_voting if batch_voting else None,
        )
    if second_data_alone is not None:
        first, second = last.per_dataset
        alone = second_data_alone.stages[-1].evaluation
        before_second = evaluations[-1 - len(second_data_alone.stages)]
        measures = replace(
            measures,
            forward_transfer=last.per_dataset[second] - alone.accuracy,
            backward_transfer=last.per_dataset[first] - before_second.per_dataset[first],
        )
    return measures


def costs_of(record: RunRecord) -> Costs:
    stages = record.stages
    learning = [stage.learning for stage in stages if stage.learning is not None]
    return Costs(
        epochs=statistics.fmean(stage.training.epochs for stage in stages),
        learning=_in_plain_forwards(learning),
        prediction=_in_plain_forwards([stages[-1].prediction]),
        bytes_per_task=statistics.fmean(record.task_bytes),
        shared_bytes=record.shared_bytes,
    )


def _in_plain_forwards(timings: Sequence[Timing]) -> float | None:
    if not timings:
        return None
    seconds = sum(timing.seconds for timing in timings)
    plain_seconds = sum(timing.plain_seconds for timing in timings)
    return seconds / plain_seconds
