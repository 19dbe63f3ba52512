"""Zero-shot CLIP and Continual-CLIP: each task adds its class names, and nothing trains."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ...backbones.text import Tokens
from ...classifiers.class_sums import cosines
from ...data.passes import TaskData
from ...state.task import Task
from ...utils.tensors import Tensors
from ..base import Learner, Method
from ..registry import register_method
from ..text_prompts import DEFAULT_CLIP, TextMethodConfig


@dataclass(kw_only=True)
class ZeroShotCLIPConfig(TextMethodConfig):
    """Zero-shot classification: the class whose name, put into a sentence, is nearest to the image by cosine.

    It needs a `CLIPModel` or a `SiglipModel`. Nothing trains: a task only adds its class names.

    Attributes:
        templates: One sentence or several, with {} for the class. The features of several are averaged.
            Continual-CLIP's is "a bad photo of a {}.".
        class_texts: Words for classes whose names say nothing, such as {"n01440764": "tench"}.

    Raises:
        ValueError: If a template has no {}, or `lora_rank` is above 0.

    Example:
        >>> base = AutoModel.from_pretrained("openai/clip-vit-base-patch32")
        >>> model = get_continual_model(base, ZeroShotCLIPConfig(templates="a photo of a {}, a bird."))
    """

    templates: str | tuple[str, ...] = ("a photo of a {}.",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.templates = (self.templates,) if isinstance(self.templates, str) else self.templates
        if not self.templates or any("{}" not in template for template in self.templates):
            raise ValueError(f"templates needs one sentence or more, each with {{}} for the class: {self.templates}.")
        if self.lora_rank:
            raise ValueError("Zero-shot CLIP trains nothing, so lora_rank must be 0.")


@register_method("zero-shot", ZeroShotCLIPConfig)
class ZeroShotCLIP(Method[ZeroShotCLIPConfig]):
    default_base = DEFAULT_CLIP
    reads_text = True
    has_fixed_features = True
    reads_queries = False

    def check_task(self, task: Task) -> None:
        for name in task.class_names:
            self._sentences(name)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        return self.name_classes(task)

    def name_classes(self, task: Task) -> Tensors:
        features = self.backbone.text.plain([one for name in task.class_names for one in self._sentences(name)])
        return {"text_features": F.normalize(features).unflatten(0, (len(task.class_names), -1)).mean(dim=1)}

    def classify(self, pixel_values: Tensor) -> Tensors:
        scores = cosines(self.encode(pixel_values), self.stacked("text_features"))
        return {"logits": self.backbone.text.logit_scale * self.best_by_class(scores)}

    def _sentences(self, class_name: str) -> list[Tokens]:
        return [self.config.tokens(self.backbone.text, class_name, template) for template in self.config.templates]
