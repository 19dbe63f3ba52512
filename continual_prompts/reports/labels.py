"""What the tables, the pictures and results.json call things. The order here is that of the columns."""

from collections.abc import Iterable, Sequence

from .results import Costs, Measures, MethodResult
from .summary import Spread

BATCH_VOTING = "batch voting (leaks the task)"
COST_FORMATS = {
    "epochs": ".3g",
    "learning (F)": ".2f",
    "prediction (F)": ".2f",
    "bytes per task": ",.0f",
    "shared bytes": ",.0f",
}


def labelled_measures(measures: Measures) -> dict[str, float]:
    per_dataset = {f"on {name}": accuracy for name, accuracy in measures.per_dataset.items()}
    values = {
        "final accuracy": measures.final_accuracy,
        "per-class mean": measures.per_class_mean,
        "mean accuracy": measures.mean_accuracy,
        "forgetting": measures.forgetting,
        "right task": measures.right_task,
        "unknown AUROC": measures.unknown_auroc,
        BATCH_VOTING: measures.batch_voting,
        "calibration error": measures.calibration_error,
        **per_dataset,
        "forward transfer": measures.forward_transfer,
        "backward transfer": measures.backward_transfer,
    }
    return {label: value for label, value in values.items() if value is not None}


def labelled_costs(costs: Costs) -> dict[str, float]:
    values = {
        "epochs": costs.epochs,
        "learning (F)": costs.learning,
        "prediction (F)": costs.prediction,
        "bytes per task": costs.bytes_per_task,
        "shared bytes": costs.shared_bytes,
    }
    return {label: value for label, value in values.items() if value is not None}


def labelled_spreads(method: MethodResult) -> dict[str, Spread]:
    """Each measure and cost, over the runs that have it."""
    values: dict[str, list[float]] = {}
    for run in method.runs:
        figures = labelled_measures(run.measures) | labelled_costs(run.costs)
        for label, value in figures.items():
            values.setdefault(label, []).append(value)
    return {label: Spread.of(seen) for label, seen in values.items()}


def data_label(methods: Sequence[MethodResult]) -> str:
    """Each data set with its number of test images."""
    counts = [run.test_images for method in methods for run in method.runs]
    parts = []
    for name in counts[0]:
        fewest = min(count[name] for count in counts)
        most = max(count[name] for count in counts)
        size = f"{most:,} test images" if fewest == most else f"{fewest:,} to {most:,} test images, by seed"
        parts.append(f"{name} ({size})")
    return ", then ".join(parts)


def has_several_seeds(methods: Iterable[MethodResult]) -> bool:
    return any(len(method.runs) > 1 for method in methods)


def base_label(method: MethodResult) -> str:
    record = method.runs[0].record
    return f"{record.base_name} at {record.config['image_size']} px"


def by_base(methods: Sequence[MethodResult]) -> dict[str, list[MethodResult]]:
    """The methods that can be compared: those on one base model, at one image size."""
    groups: dict[str, list[MethodResult]] = {}
    for method in methods:
        groups.setdefault(base_label(method), []).append(method)
    return groups
