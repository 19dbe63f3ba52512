"""SimpleCIL (Zhou et al., 2023): the nearest class mean of frozen features. The baseline that prompts must beat."""

from dataclasses import dataclass

from torch import Tensor

from ...classifiers.class_sums import class_means, cosines, sum_by_class
from ...data.passes import TaskData
from ...state.task import Task
from ...utils.tensors import Tensors
from ..base import Learner, Method
from ..config import MethodConfig
from ..probes import CosineHead
from ..registry import register_method


@dataclass(kw_only=True)
class SimpleCILConfig(MethodConfig):
    """SimpleCIL (Zhou et al., 2023): the class whose mean feature is nearest, by cosine.

    It has only the settings of `MethodConfig`. Nothing trains, unless `lora_rank` is above 0.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, SimpleCILConfig())
    """


@register_method("simplecil", SimpleCILConfig)
class SimpleCIL(Method[SimpleCILConfig]):
    is_combinable = True
    exports_to_onnx = True
    has_fixed_features = True
    feature_rows = ("means",)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        labels = data.labels[data.is_new]
        counts = labels.bincount(minlength=len(self.class_names))[task.class_ids]
        return {"means": class_means(data.queries[data.is_new], labels, task.class_ids), "counts": counts}

    def classify(self, pixel_values: Tensor) -> Tensors:
        # A class that returned has a mean in several tasks. Their weighted sum points along its overall mean.
        parts = self.stacked("means") * self.stacked("counts").unsqueeze(1)
        sums = sum_by_class(parts, self.index.class_ids(), len(self.class_names))
        return {"logits": CosineHead.SCALE * cosines(self.encode(pixel_values), sums)}
