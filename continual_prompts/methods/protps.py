"""ProTPS: Prototype-Guided Text Prompt Selection for Continual Learning."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.backbone import Backbone
from ..backbones.text import TextEncoder, Tokens
from ..classifiers.class_sums import class_means, cosines
from ..data.passes import TaskData
from ..state.task import Task
from ..utils.devices import rows_at, send
from ..utils.settings import Count, Fraction, Index, Positive, Weight
from ..utils.tensors import Tensors
from .base import Batch, Learner
from .config import ClassifierName, Recipe
from .registry import register_method
from .text_prompts import TextMethodConfig, TextPromptMethod, text_cosines

USUAL_PROMPT = "a photo of a"


@dataclass(kw_only=True)
class ProTPSConfig(TextMethodConfig):
    """ProTPS learns a prototype and a text prompt for each class. The paper publishes none of these values.

    It needs a CLIP or a SigLIP. It also takes the settings of `MethodConfig`.

    Attributes:
        classifier: By default "gaussian".
        class_texts: Words for classes whose names say nothing, such as {"n01440764": "tench"}.
        prompt_length: The tokens of each class's prompt.
        sampled_names: The earlier class names that join each training step.
        contrastive_weight: λ_pp, the weight of the loss that aligns texts with prototypes (eq. 4).
        prototype_rate: The unit prototypes' learning rate, as a multiple of the prompts'.
        text_candidates: Unless classifier="paper", the best classes of an unsure image that the text judges.
            On SigLIP, also the most names that any image is compared with, in training and with classifier="paper".
        text_weight: Unless classifier="paper", the text's share in that judgement.

    Example:
        ```python
        model = get_continual_model(siglip, ProTPSConfig(class_texts={"n01440764": "tench"}))
        ```
    """

    classifier: ClassifierName = "gaussian"
    prompt_length: Count = 8
    sampled_names: Index = 10
    contrastive_weight: Weight = 1.0
    prototype_rate: Positive = 0.01
    text_candidates: Count = 5
    text_weight: Fraction = 0.2


class ProTPSLearner(Learner):
    reads_pixels = False  # the image encoder is frozen and unprompted, so each image is encoded once

    old_prototypes: Tensor

    def __init__(self, method: "ProTPS", task: Task, data: TaskData) -> None:
        super().__init__()
        self.config = method.config
        self.names = method.name_tokens(task)
        means = class_means(data.queries, data.labels, task.class_ids)
        # Only their direction counts, and Adam turns longer vectors more slowly.
        self.prototypes = nn.Parameter(F.normalize(means) / self.config.prototype_rate)
        self.prompts = nn.Parameter(method.first_prompts(task))
        stored_names = method.stored_names()
        rows = method.index.rows_besides(task) if task.index else []
        self.old_names = [stored_names[row] for row in rows]
        old_prototypes = method.stacked("prototypes")[rows] if rows else means[:0]
        self.register_buffer("old_prototypes", old_prototypes, persistent=False)

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        features = batch.features(backbone)
        sampled = torch.randperm(len(self.old_names))[: self.config.sampled_names]
        vision = cosines(features, self.prototypes)
        strength, chosen = vision.max(dim=1)
        names = [*self.names, *(self.old_names[index] for index in sampled.tolist())]
        prototypes = torch.cat([self.prototypes, self.old_prototypes[send(sampled, features.device)]])
        closeness = cosines(features, prototypes).detach()
        if batch.labels is not None:  # an image's own name is always a candidate
            closeness = closeness.scatter(1, batch.labels.unsqueeze(1), torch.inf)
        prompts = scaled(rows_at(self.prompts, chosen), strength)
        candidates, texts = candidate_texts(backbone.text, prompts, names, closeness, self.config.text_candidates)
        text = text_cosines(features, texts)
        scale = backbone.text.logit_scale
        logits = scale * (vision + among_all(text, candidates, len(names))[:, : len(self.names)]) / 2
        if batch.labels is None:
            return logits, {}
        places = (candidates == batch.labels.unsqueeze(1)).int().argmax(dim=1)
        contrastive = contrastive_loss(texts, rows_at(prototypes, candidates), places)
        return logits, {
            "vision": F.cross_entropy(scale * vision, batch.labels),  # eq. 1
            "text": F.cross_entropy(scale * text, places),  # eq. 2
            "contrastive": self.config.contrastive_weight * contrastive,
        }


@register_method("protps", ProTPSConfig)
class ProTPS(TextPromptMethod[ProTPSConfig]):
    """Each task stores, for each of its classes, one of the `prototypes` and `prompts`, and the name's `tokens`."""

    feature_rows = ("prototypes",)

    @property
    def recipe(self) -> Recipe:
        if self.backbone.text.packs:
            return Recipe(epochs=4, max_steps=2000, batch_size=32, learning_rate=0.06)
        # Each image costs `text_candidates` whole texts, forwards and backwards.
        return Recipe(epochs=1, min_steps=8, max_steps=100, batch_size=8, learning_rate=0.06)

    @property
    def context_length(self) -> int:
        return self.config.prompt_length

    def begin_task(self, task: Task, data: TaskData) -> Learner:
        return ProTPSLearner(self, task, data)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        assert isinstance(learner, ProTPSLearner)
        tensors = super().end_task(task, data, learner) | {"prototypes": F.normalize(learner.prototypes)}
        if self.state.classifier and self.state.classifier.main.takes_names:  # for when classes are added by name
            tensors["text_features"] = self._text_features(task)
        return tensors

    def name_classes(self, task: Task) -> Tensors:
        if self.config.uses_own_classifier:
            raise ValueError('ProTPS\'s own classifier needs images. Create a model with classifier="gaussian".')
        texts = self._text_features(task)
        prompts = self.first_prompts(task)
        return {"text_features": texts, "prototypes": texts, "prompts": prompts, "tokens": self.padded_tokens(task)}

    def classify(self, pixel_values: Tensor) -> Tensors:
        features = self.encode(pixel_values)
        encoder = self.backbone.text
        vision = cosines(features, self.stacked("prototypes"))
        strength, chosen = vision.max(dim=1)
        prompts = scaled(self.stacked("prompts")[chosen], strength)
        names = self.stored_names()
        closeness = vision.masked_fill(self.index.class_ids() < 0, -torch.inf)  # retired names are no candidates
        candidates, texts = candidate_texts(encoder, prompts, names, closeness, self.config.text_candidates)
        text = among_all(text_cosines(features, texts), candidates, len(names))
        vision, text = (encoder.logit_scale * self.best_by_class(one) for one in (vision, text))
        return {"logits": (vision + text) / 2, "vision": vision, "text": text}

    def reconsider(self, queries: Tensor, logits: Tensor) -> Tensor:
        """The best class picks the prompt, and the text shares out the best classes' probability anew."""
        encoder = self.backbone.text
        names = self.stored_names()
        weight = self.config.text_weight
        best, candidates = logits.topk(min(self.config.text_candidates, logits.shape[1]))
        rows = self.index.latest_rows()[candidates]  # [images, candidates]
        strength = F.cosine_similarity(queries, self.stacked("prototypes")[rows[:, 0]])
        prompts = scaled(self.stacked("prompts")[rows[:, 0]], strength).repeat_interleave(best.shape[1], dim=0)
        texts = encoder.pairs(prompts, [names[row] for row in rows.flatten().tolist()]).unflatten(0, best.shape)
        mixed = (1 - weight) * best + weight * encoder.logit_scale * text_cosines(queries, texts)
        return logits.scatter(1, candidates, mixed.log_softmax(dim=1) + best.logsumexp(dim=1, keepdim=True))

    def further_scores(self, pixel_values: Tensor, class_id: int) -> Tensors:
        """Figure 1: the class's name behind its own learned prompt, and behind CLIP's usual one."""
        encoder = self.backbone.text
        row = int(self.index.latest_rows()[class_id])
        if row < 0:  # a class of examples alone has neither a text nor a prompt
            return {}
        features = self.backbone.image(pixel_values)
        name = [self.stored_names()[row]]
        strength = F.cosine_similarity(features.detach(), self.stacked("prototypes")[row, None])
        learned = encoder.all_pairs(scaled(self.stacked("prompts")[row], strength), name)
        usual = encoder.all_pairs(encoder.embed([encoder.tokenize(USUAL_PROMPT)]), name)
        plain_title = "plain CLIP" if encoder.packs else "plain SigLIP"
        return {
            "learned prompt": text_cosines(features, learned)[:, 0],
            plain_title: text_cosines(self.backbone.plain_image(pixel_values), usual)[:, 0],
        }

    def first_prompts(self, task: Task) -> Tensor:
        text = self.backbone.text
        length = self.config.prompt_length
        return text.embed((list(text.tokenize(USUAL_PROMPT)) * length)[-length:]).repeat(len(task.class_names), 1, 1)

    def _text_features(self, task: Task) -> Tensor:
        """Of each of the task's names behind the usual prompt, as zero-shot classification has them."""
        text = self.backbone.text
        usual = text.tokenize(USUAL_PROMPT)
        return F.normalize(text.plain([[*usual, *name][-text.room :] for name in self.name_tokens(task)]))


def scaled(prompts: Tensor, strength: Tensor) -> Tensor:
    """Each image's selected prompt [images, length, width], times the cosine λ that selected it."""
    return strength.view(-1, 1, 1) * prompts


def candidate_texts(
    encoder: TextEncoder, prompts: Tensor, names: Sequence[Tokens], closeness: Tensor, limit: int
) -> tuple[Tensor, Tensor]:
    """Each image's candidates among `names`, and their features behind its prompt: [images, candidates, size].

    All names are candidates where they can be packed. Otherwise the `limit` with the most `closeness` [images, names].
    """
    if encoder.packs:
        return torch.arange(len(names), device=prompts.device).expand_as(closeness), encoder.all_pairs(prompts, names)
    candidates = closeness.topk(min(limit, len(names))).indices
    chosen_names = [names[index] for index in candidates.flatten().tolist()]
    texts = encoder.pairs(prompts.repeat_interleave(candidates.shape[1], dim=0), chosen_names)
    return candidates, texts.unflatten(0, candidates.shape)


def among_all(scores: Tensor, candidates: Tensor, names: int) -> Tensor:
    """[images, candidates] -> [images, names]. A name that was no candidate scores just under the worst that was."""
    floor = scores.detach().amin(dim=1, keepdim=True) - 1e-4
    return floor.repeat(1, names).scatter(1, candidates, scores)


def contrastive_loss(texts: Tensor, prototypes: Tensor, labels: Tensor) -> Tensor:
    """Eq. 3, of [images, names, size] each. The sum over all pairs is the product of two sums, so no pair is formed."""
    texts = F.normalize(texts, dim=-1)
    prototypes = F.normalize(prototypes, dim=-1)
    positive = (texts * prototypes).sum(dim=-1).gather(1, labels.unsqueeze(1)).squeeze(1)
    negatives = (texts.sum(dim=1) * prototypes.sum(dim=1)).sum(dim=-1) - positive
    return (1 - positive + negatives / max(1, texts.shape[1] ** 2 - 1)).mean()
