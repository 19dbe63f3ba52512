"""ProTPS: Prototype-Guided Text Prompt Selection for Continual Learning."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones import Backbone
from ..backbones.text import Tokens
from ..classifiers.class_sums import class_means, cosines
from ..data.passes import TaskData
from ..state.task import Task
from ..utils.devices import rows_at, send
from ..utils.settings import Count, Fraction, Index, Positive, Weight
from ..utils.tensors import Tensors
from .base import Batch, Learner
from .class_text import TextMethodConfig
from .config import BEST_CLASSIFIER, Classifier, Recipe
from .registry import register_method
from .text_prompts import TextPromptMethod, text_cosines

USUAL_PROMPT = "a photo of a"


@dataclass(kw_only=True)
class ProTPSConfig(TextMethodConfig):
    """ProTPS learns a prototype and a text prompt for each class. The paper publishes none of these values.

    Attributes:
        prompt_length: The tokens of each class's prompt.
        sampled_names: The earlier class names that join each training step.
        contrastive_weight: λ_pp (eq. 4).
        prototype_rate: The unit prototypes' learning rate, as a multiple of the prompts'.
        text_candidates: Unless classifier="paper", the best classes of an unsure image that the text judges.
        text_weight: Unless classifier="paper", the text's share in that judgement.
    """

    classifier: Classifier = BEST_CLASSIFIER
    prompt_length: Count = 8
    sampled_names: Index = 10
    contrastive_weight: Weight = 1.0
    prototype_rate: Positive = 0.01
    text_candidates: Count = 5
    text_weight: Fraction = 0.2


class ProTPSLearner(Learner):
    reads_pixels = False  # the image encoder is frozen and unprompted, so each image is encoded once

    old_prototypes: Tensor

    def __init__(
        self,
        config: ProTPSConfig,
        means: Tensor,
        first_prompt: Tensor,
        names: Sequence[Tokens],
        old_names: Sequence[Tokens],
        old_prototypes: Tensor,
    ) -> None:
        super().__init__()
        self.config = config
        self.names = names
        self.old_names = old_names
        # Only their direction counts, and Adam turns longer vectors more slowly.
        self.prototypes = nn.Parameter(F.normalize(means) / config.prototype_rate)
        self.prompts = nn.Parameter(first_prompt.repeat(len(names), 1, 1))
        self.register_buffer("old_prototypes", old_prototypes, persistent=False)

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        features = batch.features(backbone)
        sampled = torch.randperm(len(self.old_names))[: self.config.sampled_names]
        vision = cosines(features, self.prototypes)
        strength, chosen = vision.max(dim=1)
        names = [*self.names, *(self.old_names[index] for index in sampled.tolist())]
        prompts = scaled(rows_at(self.prompts, chosen), strength)
        texts = backbone.text.all_pairs(prompts, names)  # [images, names, size]
        text = text_cosines(features, texts)
        scale = backbone.text.logit_scale
        logits = scale * (vision + text[:, : len(self.names)]) / 2
        if batch.labels is None:
            return logits, {}
        prototypes = torch.cat([self.prototypes, self.old_prototypes[send(sampled, features.device)]])
        return logits, {
            "vision": F.cross_entropy(scale * vision, batch.labels),  # eq. 1
            "text": F.cross_entropy(scale * text, batch.labels),  # eq. 2
            "contrastive": self.config.contrastive_weight * contrastive_loss(texts, prototypes, batch.labels),
        }


@register_method("protps", ProTPSConfig)
class ProTPS(TextPromptMethod[ProTPSConfig]):
    """Each task stores, for each of its classes, one of the `prototypes` and `prompts`, and the name's `tokens`."""

    @property
    def recipe(self) -> Recipe:
        return Recipe(epochs=4, max_steps=2000, batch_size=32, learning_rate=0.06, augmentation="none")

    @property
    def context_length(self) -> int:
        return self.config.prompt_length

    def begin_task(self, task: Task, data: TaskData) -> Learner:
        text = self.backbone.text
        length = self.config.prompt_length
        means = class_means(data.queries, data.labels, task.class_ids)
        first_prompt = text.embed((list(text.tokenize(USUAL_PROMPT)) * length)[-length:])
        old_names = []
        old_prototypes = means[:0]
        if self.task_tensors:
            names = self.stored_names()
            entries = self.earlier_entries(task)
            old_names = [names[entry] for entry in entries]
            old_prototypes = self.stacked("prototypes")[entries]
        return ProTPSLearner(self.config, means, first_prompt, self.name_tokens(task), old_names, old_prototypes)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        assert isinstance(learner, ProTPSLearner)
        return super().end_task(task, data, learner) | {"prototypes": F.normalize(learner.prototypes)}

    def classify(self, pixel_values: Tensor) -> Tensors:
        features = self.features(pixel_values)
        encoder = self.backbone.text
        vision = cosines(features, self.stacked("prototypes"))
        strength, chosen = vision.max(dim=1)
        texts = encoder.all_pairs(scaled(self.stacked("prompts")[chosen], strength), self.stored_names())
        vision, text = (
            encoder.logit_scale * self.best_by_class(one) for one in (vision, text_cosines(features, texts))
        )
        return {"logits": (vision + text) / 2, "vision": vision, "text": text}

    def reconsider(self, queries: Tensor, logits: Tensor) -> Tensor:
        """The best class picks the prompt, and the text shares out the best classes' probability anew."""
        encoder = self.backbone.text
        names = self.stored_names()
        weight = self.config.text_weight
        best, candidates = logits.topk(min(self.config.text_candidates, logits.shape[1]))
        entries = self.latest_entries()[candidates]  # [images, candidates]
        strength = F.cosine_similarity(queries, self.stacked("prototypes")[entries[:, 0]])
        prompts = scaled(self.stacked("prompts")[entries[:, 0]], strength).repeat_interleave(best.shape[1], dim=0)
        texts = encoder.pairs(prompts, [names[entry] for entry in entries.flatten().tolist()]).unflatten(0, best.shape)
        mixed = (1 - weight) * best + weight * encoder.logit_scale * text_cosines(queries, texts)
        return logits.scatter(1, candidates, mixed.log_softmax(dim=1) + best.logsumexp(dim=1, keepdim=True))

    def further_scores(self, pixel_values: Tensor, class_id: int) -> Tensors:
        """Figure 1: the class's name behind its own learned prompt, and behind CLIP's usual one."""
        encoder = self.backbone.text
        entry = int(self.latest_entries()[class_id])
        features = self.backbone.image(pixel_values)
        name = [self.stored_names()[entry]]
        strength = F.cosine_similarity(features.detach(), self.stacked("prototypes")[entry, None])
        learned = encoder.all_pairs(scaled(self.stacked("prompts")[entry], strength), name)
        usual = encoder.all_pairs(encoder.embed([encoder.tokenize(USUAL_PROMPT)]), name)
        return {
            "learned prompt": text_cosines(features, learned)[:, 0],
            "plain CLIP": text_cosines(self.backbone.plain_image(pixel_values), usual)[:, 0],
        }


def scaled(prompts: Tensor, strength: Tensor) -> Tensor:
    """Each image's selected prompt [images, length, width], times the cosine λ that selected it."""
    return strength.view(-1, 1, 1) * prompts


def contrastive_loss(texts: Tensor, prototypes: Tensor, labels: Tensor) -> Tensor:
    """Eq. 3. The sum over all pairs of a text and a prototype is the product of two sums, so no pair is formed."""
    texts = F.normalize(texts, dim=-1)
    prototypes = F.normalize(prototypes, dim=-1)
    own_texts = texts[torch.arange(len(labels), device=labels.device), labels]
    positive = (own_texts * rows_at(prototypes, labels)).sum(dim=-1)
    negatives = (texts.sum(dim=1) * prototypes.sum(dim=0)).sum(dim=-1) - positive
    return (1 - positive + negatives / max(1, len(prototypes) ** 2 - 1)).mean()
