"""Puts labelled images to a model."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field

from ..data.images.preprocessing import Preprocessing
from ..data.labelled import LabelledImages
from ..data.loading import images_for
from ..data.names import refuse_lookalikes
from ..data.passes import TaskImages
from ..data.sources.listing import read_column
from ..data.sources.splits import EVALUATION_SPLITS
from ..predicting.cache import FeatureCache
from ..predicting.predictor import Predictor
from ..state.acceptance import Acceptance
from ..state.task import ids_of
from ..storage.manifest import Measurement
from ..utils.processes import Processes
from ..utils.settings import checked
from .accuracy import evaluate
from .report import EvaluationReport
from .thresholds import CalibrationReport, calibrate

_ErrorRate = Annotated[float, Field(gt=0, lt=1, description="a share between 0 and 1, such as 0.02")]


class Examiner:
    """It shares the images among its `processes`, and keeps their features for the next call."""

    def __init__(self, preprocessing: Preprocessing, processes: Processes | None = None) -> None:
        self.preprocessing = preprocessing
        self.processes = processes or Processes()
        self._caches: dict[int, FeatureCache] = {}

    def evaluate(
        self,
        predictor: Predictor,
        data: Any,
        classes: Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
    ) -> tuple[EvaluationReport, Measurement]:
        """The report, and what a model card would quote of it."""
        if isinstance(by, str) and isinstance(data, LabelledImages):
            raise ValueError("Loaded images have no columns. Pass the data itself, or a value for each row as by.")
        groups = read_column(data, by, EVALUATION_SPLITS, None) if isinstance(by, str) else by
        held_out = self._held_out(predictor, data)
        if groups is not None and len(groups) != len(held_out.images.sources):
            raise ValueError(f"by has {len(groups)} values, and the data has {len(held_out.images.sources)} rows.")
        groups = None if groups is None else list(map(str, groups))
        report = evaluate(predictor, self._cache(predictor), held_out, classes, groups)
        return report, Measurement(
            accuracy=report.accuracy,
            images=report.images,
            classes=len(report.per_class),
            data=held_out.images.name,
            learned_images=report.learned_images,
        )

    def calibrate(self, predictor: Predictor, data: Any, max_error: float) -> tuple[Acceptance, CalibrationReport]:
        max_error = checked("max_error", max_error, _ErrorRate)
        return calibrate(predictor, self._cache(predictor), self._held_out(predictor, data), max_error)

    def _held_out(self, predictor: Predictor, data: Any) -> TaskImages:
        """The images, with -1 for a class that the model lacks."""
        state = predictor.state
        images = images_for(self.preprocessing, data, EVALUATION_SPLITS)
        self.processes.check_agree((images.digest, state.task_names, state.class_names))
        refuse_lookalikes(images.class_names, known=state.class_names)
        labels = ids_of(images.labels, state.class_names)
        return TaskImages(images, labels, self.preprocessing, predictor.method.backbone.device, self.processes)

    def _cache(self, predictor: Predictor) -> FeatureCache | None:
        if torch.is_autocast_enabled(predictor.method.backbone.device.type):
            return None
        undone = predictor.state.undone_tasks  # after an undo, a task's number stands for another prompt
        self._caches = {undone: self._caches.get(undone) or FeatureCache()}
        return self._caches[undone]
