"""HiDe-Prompt (Wang et al., 2023): a prefix for each task, and two classifiers retrained on sampled features."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...backbones.backbone import Backbone
from ...classifiers.class_sums import sum_by_class
from ...data.passes import TaskData
from ...state.task import Task
from ...utils.modules import TensorGroup
from ...utils.settings import Count, Fraction, Index, Positive, Weight
from ...utils.tensors import Tensors, best_by_owner
from ..base import Batch, Learner
from ..config import Recipe
from ..probes import linear
from ..registry import register_method
from ..visual_prompts import LayersConfig, PromptLearner, SelectingMethod, prefixes_at

SELECTOR_EPOCHS = 20
SELECTOR_BATCH_SIZE = 128
SELECTOR_RATE = 0.0005 * 128 / 256
SAMPLED_BATCH_SIZE = 120
SAMPLED_RATE = 0.005
IMAGES_PER_CENTROID = 5  # at least, on average, so that the centroids are no list of the images' features
K_MEANS_ROUNDS = 20
CLASS_ROWS = ("head/weight", "head/bias", "selector/weight", "selector/bias")


@dataclass(kw_only=True)
class HiDePromptConfig(LayersConfig):
    """HiDe-Prompt (Wang et al., 2023): a prefix for each task, a classifier that picks the task, and one for the class.

    After each task, both classifiers are retrained on features drawn around stored centroids of all classes.

    Attributes:
        prefix_length: The rows that a prefix adds to a layer's attention keys. It adds as many to the values.
        layers: The layers to prompt, counted from 0. By default 0 to 4.
        momentum: The share of the earlier prefixes' mean in a task's prefix.
        repulsion_weight: The weight of the loss that keeps features away from each other and from the centroids.
        temperature: The temperature of that loss.
        centroids: The most centroids to store for each class of a task.
        recalibration_epochs: The epochs of retraining on drawn features. An epoch has one step for each class.

    Example:
        >>> base = AutoModel.from_pretrained("facebook/dinov2-small")
        >>> model = get_continual_model(base, HiDePromptConfig(centroids=5))
    """

    prefix_length: Count = 5
    momentum: Fraction = 0.01
    repulsion_weight: Weight = 0.1
    temperature: Positive = 0.8
    centroids: Count = 10
    recalibration_epochs: Index = 30


class Centroids(NamedTuple):
    """Each class as a few Gaussians, from which features like its own can be drawn."""

    means: Tensor  # [centroids, size]
    variances: Tensor  # likewise
    labels: Tensor  # [centroids]

    @classmethod
    def restore(cls, tensors: Mapping[str, Tensor], name: str, size: int) -> "Centroids":
        none = cls(torch.empty(0, size), torch.empty(0, size), torch.empty(0, dtype=torch.long))
        return cls(*(tensors.get(f"{name}/{part}", empty) for part, empty in none._asdict().items()))

    def tensors(self, name: str) -> dict[str, Tensor]:
        return {f"{name}/{part}": tensor for part, tensor in self._asdict().items()}

    def joined(self, features: Tensor, labels: Tensor, per_class: int) -> "Centroids":
        """These, and up to `per_class` more for each class in `labels`."""
        parts = [self]
        for label in labels.unique():
            for cluster in _clusters(features[labels == label], per_class):
                variance, mean = torch.var_mean(cluster, dim=0, correction=0, keepdim=True)
                parts.append(Centroids(mean, variance, label[None]))
        return Centroids(*map(torch.cat, zip(*parts, strict=True)))

    def regrouped(self, destinations: Tensor) -> "Centroids":
        """With class i moved to `destinations[i]`, or gone at -1."""
        moved = self._replace(labels=destinations[self.labels])
        return Centroids(*(part[moved.labels >= 0] for part in moved))

    def samples(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Endless batches of features and labels, in which all classes are equally likely."""
        generator = torch.Generator().manual_seed(0)
        chances = 1 / self.labels.bincount()[self.labels]
        deviations = self.variances.sqrt()
        while True:
            rows = torch.multinomial(chances, batch_size, replacement=True, generator=generator)
            noise = torch.randn(batch_size, self.means.shape[1], generator=generator)
            yield self.means[rows] + deviations[rows] * noise, self.labels[rows]


def _clusters(features: Tensor, most: int) -> list[Tensor]:
    """By k-means, from evenly spread images."""
    count = max(1, min(most, len(features) // IMAGES_PER_CENTROID))
    centres = features[:: len(features) // count][:count]
    for _ in range(K_MEANS_ROUNDS):
        members = F.one_hot(torch.cdist(features, centres).argmin(dim=1)).T.bool()
        clusters = [features[own] for own in members if own.any()]
        centres = torch.stack([cluster.mean(dim=0) for cluster in clusters])
    return clusters


class HiDeLearner(PromptLearner[HiDePromptConfig]):
    def __init__(self, method: "HiDePrompt", task: Task) -> None:
        super().__init__(method, task)
        first = 2 * torch.rand(1, len(self.layers), 2 * self.config.prefix_length, self.width) - 1
        self.prompt = nn.Parameter(method.inherited("prompt", first))
        prompts = method.stacked("prompt") if task.index else first[:0]
        earlier = {"centroids": method.centroids("head").means, "prompts": prompts}
        self.earlier = TensorGroup(earlier, method.backbone.device)

    def forward(self, backbone: Backbone, batch: Batch) -> tuple[Tensor, Tensors]:
        features = backbone.image(batch.pixel_values, prefixes_at(self.layers, self.blended_prompt()))
        logits = self.head(features)
        points = torch.cat([self.earlier["centroids"], features])
        repulsion = -(linear(points, points) / self.config.temperature).log_softmax(dim=1).diagonal().mean()
        return logits, batch.losses(logits, repulsion=self.config.repulsion_weight * repulsion)

    def blended_prompt(self) -> Tensor:
        earlier = self.earlier["prompts"]
        return self.prompt.lerp(earlier.mean(dim=0), self.config.momentum) if len(earlier) else self.prompt

    def schedule(self, share: float) -> float:
        return 1.0 if share < 0.6 else 0.1

    def relative_rate(self, parameter_name: str) -> float:
        return 0.1 if parameter_name.startswith("head") else 1.0


@register_method("hide-prompt", HiDePromptConfig)
class HiDePrompt(SelectingMethod[HiDePromptConfig]):
    """The "selector" names a class from the query, whose task gives the prefix. The "head" reads the prompted feature.

    Both span all classes, so they are `shared`. The centroids from which each is retrained stay in `memory`.
    """

    reads_queries = True
    learns_one_class = True
    learner_class = HiDeLearner
    recipe = Recipe(epochs=50, batch_size=24, learning_rate=0.03, rate_batch_size=256, augmentation="zoom")

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        assert isinstance(learner, HiDeLearner)
        prompt = learner.blended_prompt()
        features = data.encode(lambda pixel_values: self.backbone.image(pixel_values, prefixes_at(self.layers, prompt)))
        self._remember("head", features, data.labels)
        if self.config.uses_own_classifier:
            self._remember("selector", data.queries, data.labels)
            weights = self._grown_classifiers()
            for name, rows in learner.head.state_dict(prefix="head/").items():
                weights[name][task.class_ids] = rows.cpu()
            _train_selector(weights, task, data)
            self._keep(weights, recalibrate=task.index > 0)
        return {"prompt": prompt}

    def regroup(self, destinations: Tensor) -> None:
        for name in ("head", "selector"):
            self.memory |= self.centroids(name).regrouped(destinations).tensors(f"centroids/{name}")
        if self.config.uses_own_classifier:
            weights = self._classifiers()
            classes = len(self.class_names)
            sizes = sum_by_class(torch.ones(len(destinations), 1), destinations, classes)
            for name in CLASS_ROWS:
                rows = sum_by_class(weights[name].view(len(destinations), -1), destinations, classes) / sizes
                weights[name] = rows.view(classes, *weights[name].shape[1:])
            self._keep(weights, recalibrate=True)

    def affinity(self, pixel_values: Tensor) -> Tensor:
        logits = selector(self.shared.as_dict(), self.encode(pixel_values))
        return best_by_owner(logits, self.index.latest_tasks(), len(self.tasks))

    def head_logits(self, features: Tensor) -> Tensor:
        return head(self.shared.as_dict(), features)

    def centroids(self, name: str) -> Centroids:
        return Centroids.restore(self.memory, f"centroids/{name}", self.backbone.image.width)

    def _remember(self, name: str, features: Tensor, labels: Tensor) -> None:
        self.memory |= self.centroids(name).joined(features, labels, self.config.centroids).tensors(f"centroids/{name}")

    def _classifiers(self) -> Tensors:
        """A copy on the CPU, where every process trains them alike."""
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.shared.as_dict().items()}

    def _grown_classifiers(self) -> Tensors:
        width = self.backbone.image.width
        parts = {"up": nn.Linear(width, 2 * width), "down": nn.Linear(2 * width, width), "norm": nn.LayerNorm(width)}
        weights = {f"selector/{name.replace('.', '/')}": one for name, one in nn.ModuleDict(parts).state_dict().items()}
        weights |= self._classifiers()
        for name in CLASS_ROWS:
            rows = torch.zeros(len(self.class_names), *([width] if name.endswith("weight") else []))
            known = weights.get(name, rows[:0])
            weights[name] = torch.cat([known, rows[len(known) :]])
        return weights

    def _keep(self, weights: Tensors, *, recalibrate: bool) -> None:
        steps = self.config.recalibration_epochs * len(self.class_names) if recalibrate else 0
        for name, classifier in {"head": head, "selector": selector}.items():
            optimizer = torch.optim.SGD(_named(weights, name), SAMPLED_RATE, momentum=0.9, weight_decay=5e-4)
            _fit(partial(classifier, weights), optimizer, self.centroids(name).samples(SAMPLED_BATCH_SIZE), steps)
        self.share(weights)


def head(weights: Tensors, features: Tensor) -> Tensor:
    return linear(features, weights["head/weight"], weights["head/bias"])


def selector(weights: Tensors, queries: Tensor) -> Tensor:
    """A residual MLP, a LayerNorm and a linear layer."""

    def layer(path: str) -> tuple[Tensor, Tensor]:
        return weights[f"{path}/weight"], weights[f"{path}/bias"]

    widened = F.gelu(linear(queries, *layer("selector/up")))
    hidden = queries + linear(widened, *layer("selector/down"))
    normalised = F.layer_norm(hidden, hidden.shape[-1:], *layer("selector/norm"))
    return linear(normalised, *layer("selector"))


def _train_selector(weights: Tensors, task: Task, data: TaskData) -> None:
    """On the task's own queries, among its own classes."""
    labels = (data.labels.unsqueeze(1) == task.class_ids).int().argmax(dim=1)
    order = [rows for _ in range(SELECTOR_EPOCHS) for rows in torch.randperm(len(data)).split(SELECTOR_BATCH_SIZE)]
    optimizer = torch.optim.Adam(_named(weights, "selector"), SELECTOR_RATE)
    batches = ((data.queries[rows], labels[rows]) for rows in order)
    _fit(lambda queries: selector(weights, queries)[:, task.class_ids], optimizer, batches, len(order))


def _named(weights: Tensors, classifier: str) -> list[Tensor]:
    return [tensor.requires_grad_() for name, tensor in sorted(weights.items()) if name.startswith(classifier)]


@torch.enable_grad()
def _fit(
    classify: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    batches: Iterator[tuple[Tensor, Tensor]],
    steps: int,
) -> None:
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for features, labels in islice(batches, steps):
        F.cross_entropy(classify(features), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
