"""Accuracy on labelled images."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.labelled import LabelledImages
from ..data.names import clean_name, refuse_lookalikes
from ..data.passes import TaskImages
from ..data.preprocessing import Preprocessing
from ..methods.predictor import Predictor
from ..utils.processes import Processes
from ..utils.settings import refuse_unknown

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationReport:
    """Accuracies are from 0 to 1. Classes and tasks without images are absent."""

    accuracy: float
    images: int
    per_class: dict[str, float]
    per_task: dict[str, float]  # over the images of each task's classes, which still compete with all others
    per_classifier: dict[str, float]  # of the method's partial classifiers, each alone
    images_per_class: dict[str, int]
    unknown_classes: list[str]  # in the data but not in the model; their images are left out


def evaluate(
    predictor: Predictor,
    preprocessing: Preprocessing,
    images: LabelledImages,
    classes: Sequence[str] | None,
    processes: Processes,
) -> EvaluationReport:
    state = predictor.state
    device = predictor.method.backbone.device
    ids = {name: index for index, name in enumerate(state.class_names)}
    refuse_lookalikes([*ids, *images.class_names])
    unknown = [name for name in images.class_names if name not in ids]
    if isinstance(classes, str):
        raise TypeError("classes must be a list of class names.")
    if classes is not None:
        classes = [clean_name(str(name)) for name in classes]
        refuse_unknown("class", classes, ids)
        ids = {name: ids[name] for name in classes}
    labels = torch.tensor([ids.get(label, -1) for label in images.labels])
    if not (rows := (labels >= 0).nonzero().flatten().tolist()):
        raise ValueError(f"None of the data's classes is among the model's. The data has {images.class_names!r:.200}.")
    if unknown and classes is None:
        logger.warning("Leaving out %d class(es) that the model has not learned, such as %r.", len(unknown), unknown[0])

    candidates = torch.tensor(sorted(ids.values()), device=device)
    data = TaskImages(images, labels, preprocessing, device, processes)
    labels = labels[rows]
    answers = classify_rows(predictor, data, rows, lambda logits: candidates[logits[:, candidates].argmax(dim=1)])
    by_classifier = {name: (answer == labels).double() for name, answer in answers.items()}
    right = by_classifier.pop("logits")
    counts = labels.bincount(minlength=len(state.class_names))
    right_by_class = labels.bincount(right, minlength=len(counts))
    return EvaluationReport(
        accuracy=float(right.mean()),
        images=len(rows),
        per_class={name: float(right_by_class[i] / counts[i]) for name, i in ids.items() if counts[i]},
        per_task={
            task.name: float(right_by_class[task.live_ids].sum() / counts[task.live_ids].sum())
            for task in state.tasks
            if counts[task.live_ids].any()
        },
        per_classifier={name: float(column.mean()) for name, column in by_classifier.items()},
        images_per_class={name: int(counts[i]) for name, i in ids.items() if counts[i]},
        unknown_classes=unknown,
    )


def classify_rows(
    predictor: Predictor, data: TaskImages, rows: Sequence[int], keep: Callable[[Tensor], Tensor]
) -> dict[str, Tensor]:
    """What `keep` makes of the logits of the images in `rows`, for "logits" and each partial classifier."""
    classifiers: list[str] = []

    def classify(pixel_values: Tensor) -> Tensor:  # [images, classifiers, ...]
        logits = predictor.classify(pixel_values)
        classifiers[:] = logits
        return torch.stack([keep(one) for one in logits.values()], dim=1)

    kept = data.encode(classify, rows)
    names = data.processes.gather(classifiers)[-1]  # the last process is the one that always gets an image
    return dict(zip(names, kept.unbind(dim=1), strict=True))
