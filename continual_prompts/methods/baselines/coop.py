"""CoOp (Zhou et al., 2022): learned words before every class name. Here it keeps no images to replay."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...backbones.text import TextEncoder, Tokens
from ...classifiers.class_sums import cosines
from ...data.passes import TaskData
from ...state.task import Task
from ...utils.settings import Count
from ...utils.tensors import Tensors
from ..base import Batch, Learner
from ..config import Recipe
from ..registry import register_method
from ..text_prompts import TextMethodConfig, TextPromptMethod

WARM_UP_SHARE = 1 / 200  # one of its 200 epochs
WARM_UP_RATE = 1e-5 / 0.002


@dataclass(kw_only=True)
class CoOpConfig(TextMethodConfig):
    """CoOp (Zhou et al., 2022): a context of learned words precedes every class name.

    It needs a `CLIPModel` or a `SiglipModel`, and keeps no images to replay.

    Attributes:
        prompt_length: The tokens of the context.
        class_specific: Whether each class has a context of its own. Otherwise all tasks train one.
        class_texts: Words for classes whose names say nothing, such as {"n01440764": "tench"}.

    Example:
        >>> base = AutoModel.from_pretrained("openai/clip-vit-base-patch32")
        >>> model = get_continual_model(base, CoOpConfig(prompt_length=4))
    """

    prompt_length: Count = 16
    class_specific: bool = False


class CoOpLearner(Learner):
    reads_pixels = False

    def __init__(self, method: "CoOp", task: Task) -> None:
        super().__init__()
        self.names = method.name_tokens(task)
        specific = method.config.class_specific
        count = len(self.names) if specific else 1
        first = 0.02 * torch.randn(count, method.context_length, method.backbone.text.width)
        self.context = nn.Parameter(first if specific else method.inherited("context", first))

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        texts = _encode(backbone.text, self.context, self.names)
        logits = backbone.text.logit_scale * cosines(batch.features(backbone), texts)
        return logits, batch.losses(logits)

    def schedule(self, share: float) -> float:
        return WARM_UP_RATE if share < WARM_UP_SHARE else super().schedule(share)


@register_method("coop", CoOpConfig)
class CoOp(TextPromptMethod[CoOpConfig]):
    """No text depends on the image, so all names' `text_features` are encoded once after each task, and shared."""

    recipe = Recipe(
        epochs=200,
        max_steps=2000,  # the epochs are meant for a few images a class
        batch_size=32,
        optimizer="sgd",
        weight_decay=5e-4,
        max_grad_norm=None,
        augmentation="zoom",
    )

    @property
    def context_length(self) -> int:
        return self.config.prompt_length

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if self.config.class_specific and self.config.uses_own_classifier and len(task.class_names) == 1:
            raise ValueError("With class_specific=True, a task of one class would keep a random context. Add a class.")

    def begin_task(self, task: Task, data: TaskData) -> Learner:
        return CoOpLearner(self, task)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        assert isinstance(learner, CoOpLearner)
        earlier = [self.stacked("context")] if self.config.class_specific and self.task_tensors else []
        contexts = torch.cat([*earlier, learner.context])
        names = [*self.stored_names(), *learner.names]
        self.share({"text_features": _encode(self.backbone.text, contexts, names)})
        return super().end_task(task, data, learner)

    def regroup(self, destinations: Tensor) -> None:
        is_retired = self.index.class_ids() < 0
        self.share({"text_features": self.shared["text_features"][: len(is_retired)] * ~is_retired.unsqueeze(1)})

    def classify(self, pixel_values: Tensor) -> Tensors:
        scores = cosines(self.encode(pixel_values), self.shared["text_features"])
        return {"logits": self.backbone.text.logit_scale * self.best_by_class(scores)}


def _encode(encoder: TextEncoder, contexts: Tensor, names: Sequence[Tokens]) -> Tensor:
    return encoder.all_pairs(contexts, names)[0] if len(contexts) == 1 else encoder.pairs(contexts, names)
