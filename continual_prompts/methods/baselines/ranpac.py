"""RanPAC (McDonnell et al., 2023): ridge regression on a wide random projection of frozen features."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...backbones.backbone import Backbone
from ...classifiers.class_sums import ClassSums
from ...classifiers.ridge import CHUNK_IMAGES, USUAL_SCALE, Ridge, random_signs
from ...data.passes import TaskData
from ...state.task import Task
from ...utils.tensors import Tensors, from_group, into_group
from ..base import Learner, Method
from ..config import MethodConfig
from ..probes import linear
from ..registry import register_method

PENALTIES = [10.0**power for power in range(8, -9, -1)]
LEAST_SEARCH_IMAGES = 20  # held out
SEARCH_IMAGES = 2000  # of a task, at most, choose the penalty


@dataclass(kw_only=True)
class RanPACConfig(MethodConfig):
    """RanPAC (McDonnell et al., 2023): ridge regression on a wide random projection of the features.

    It has only the settings of `MethodConfig`, of which two matter most.

    Attributes:
        lora_rank: At 0, the default, nothing trains. Above 0 the first task trains a LoRA, as the full method does.
        projection_size: The width of the projection. By default the paper's 10,000 for 768 features or more, and in
            proportion for fewer.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, RanPACConfig(lora_rank=8))
    """

    def resolved(self, backbone: Backbone) -> Self:
        size = self.projection_size or 10_000 * min(backbone.image.feature_size, 768) // 768
        return replace(super().resolved(backbone), projection_size=size)


@register_method("ranpac", RanPACConfig)
class RanPAC(Method[RanPACConfig]):
    exports_to_onnx = True
    has_fixed_features = True

    @property
    def size(self) -> int:
        return self.config.projection_size or 0

    def check_task(self, task: Task) -> None:
        if self.config.uses_own_classifier and self.task_tensors and self.shared["projection"].shape[1] != self.size:
            raise ValueError(f"projection_size must be {self.shared['projection'].shape[1]}, as it was saved.")

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        if not self.config.uses_own_classifier:
            return {}
        if task.index == 0:
            self.share({"projection": random_signs(self.backbone.image.feature_size, self.size)})
        statistics = ClassSums.restore(from_group("ridge", self.memory), len(self.class_names), self.size)
        for rows in data.is_new.nonzero().flatten().split(CHUNK_IMAGES):
            statistics.add(self._project(data.queries[rows]), data.labels[rows])
        penalty = self._penalty(data, statistics)
        self._keep(statistics, penalty)
        return {"penalty": torch.tensor([penalty])}

    def regroup(self, destinations: Tensor) -> None:
        if not self.config.uses_own_classifier:  # before format 3, the ridge was kept even so
            self.memory.clear()
            self.share({"weights": torch.empty(0)})
            return
        statistics = ClassSums.restore(from_group("ridge", self.memory), len(destinations), self.size)
        self._keep(statistics.regrouped(destinations), self.stacked("penalty")[-1].item())

    def classify(self, pixel_values: Tensor) -> Tensors:
        return {"logits": USUAL_SCALE * linear(self._project(self.encode(pixel_values)), self.shared["weights"])}

    def _keep(self, statistics: ClassSums, penalty: float) -> None:
        self.memory |= into_group("ridge", statistics.tensors())
        self.share({"weights": Ridge(statistics, penalty, uniform_priors=False).weights})

    def _project(self, features: Tensor) -> Tensor:
        return linear(features, self.shared["projection"].to(features).T).relu()

    def _penalty(self, data: TaskData, statistics: ClassSums) -> float:
        """The power of ten with the least squared error on a fifth of the task, after fitting on the rest."""
        rows = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:SEARCH_IMAGES]
        asked, fitted = rows.tensor_split([len(rows) // 5])
        asked = asked[torch.isin(data.labels[asked], data.labels[fitted])]
        if len(asked) < LEAST_SEARCH_IMAGES or len(data.labels.unique()) == 1:
            # Too little to measure, and the penalty governs all earlier classes too. A share of the variance is safe.
            return 0.1 * statistics.variance + 1e-6 * float(statistics.gram.trace())
        rows = torch.cat([asked, fitted])
        held_out = len(asked)
        features = self._project(data.queries[rows]).double()
        targets = F.one_hot(data.labels[rows]).double()
        # In the dual form, one decomposition of an images × images matrix serves every penalty.
        values, vectors = torch.linalg.eigh(features[held_out:] @ features[held_out:].T)
        left = features[:held_out] @ features[held_out:].T @ vectors
        right = vectors.T @ targets[held_out:]
        floor = min(PENALTIES[0], 1e-12 * float(statistics.gram.trace()))  # anything less is lost in rounding
        solvable = [penalty for penalty in PENALTIES if penalty >= floor]
        return min(
            solvable, key=lambda penalty: float(F.mse_loss(left / (values + penalty) @ right, targets[:held_out]))
        )
