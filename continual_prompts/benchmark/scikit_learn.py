"""What an engineer would do without this library: keep the stock features of all images, and fit scikit-learn.

It is no continual method, so it is registered only when a benchmark's file names it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.passes import TaskData
from ..methods.base import Learner, Method
from ..methods.config import MethodConfig
from ..methods.probes import linear
from ..methods.registry import register_method
from ..state.task import Task
from ..utils.extras import require_extra
from ..utils.tensors import Tensors

require_extra("benchmark", "sklearn", "Comparisons with scikit-learn")


@dataclass(kw_only=True)
class ScikitLearnConfig(MethodConfig):
    """Linear discriminant analysis, with Ledoit and Wolf's shrinkage and equal priors."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_rank or not self.uses_own_classifier:
            raise ValueError(
                "scikit-learn reads stock features with its own classifier. Set no lora_rank or classifier."
            )


@register_method("scikit-learn", ScikitLearnConfig)
class ScikitLearn(Method[ScikitLearnConfig]):
    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

        classes = len(task.class_names)
        priors = np.full(classes, 1 / classes)
        analysis = LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto", priors=priors)
        analysis.fit(data.queries.double().numpy(), data.labels.numpy())
        rows = torch.from_numpy(np.column_stack([analysis.coef_, analysis.intercept_])).float()
        if classes == 2:  # it keeps only the second class's logit, less the first's
            rows = torch.cat([torch.zeros_like(rows), rows])
        return {"weight": rows[:, :-1], "bias": rows[:, -1]}

    def classify(self, pixel_values: Tensor) -> Tensors:
        features = self.encode(pixel_values)
        return {"logits": linear(features, self.stacked("weight"), self.stacked("bias"))}
