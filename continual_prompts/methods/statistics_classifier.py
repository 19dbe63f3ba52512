"""`classifier="statistics"`: choosing among the classes of all tasks, for any method."""

import copy
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.passes import TaskData
from ..heads import calibration
from ..heads.ridge import Ridge, random_signs
from ..heads.statistics import ClassStatistics
from .base import Method

PENALTY = 0.3  # times the features' variance
TRUSTED_FIRST_TASK = 100  # images
LEAST_HELD_OUT_IMAGES = 10
HELD_OUT_IMAGES = 1000  # of a task, at most, are scored to calibrate and to choose the query


class StatisticsClassifier:
    """Two ridge classifiers on random features. Their state lives in the method's `shared` and `memory`.

    The first reads the query: a feature that is made the same way for every image, so that all classes compete
    fairly. Where it is unsure, the image is encoded again under the prompt of the likeliest class's task, and the
    second, which knows each class under its own task's prompt, adds its opinion.
    """

    def __init__(self, method: Method[Any]) -> None:
        self.method, self.config = method, method.config
        size = method.backbone.image.feature_size
        if self.config.projection_size is None:
            self.config.projection_size = min(8 * size, 4096)
        self.size = size + self.config.projection_size

    @property
    def query_is_prompted(self) -> bool:
        return "statistics/query_is_prompted" in self.method.shared.as_dict()

    def queries(self, data: TaskData) -> Tensor:
        """The new task's queries. The second task also decides, for good, whether the first prompt makes them."""
        method = self.method

        def encode(prompted: bool) -> Tensor:
            return data.encode(lambda pixels: method.encode(pixels, _first_task(pixels) if prompted else None))

        if not method.prompts_images or len(method.task_tensors) != 1:
            return encode(self.query_is_prompted)
        # So far the first statistics are unprompted, and the second are under the first prompt. That prompt has
        # seen none of the new images, so they show whether it helps beyond its own task.
        plain, prompted = encode(False), encode(True)
        if (data.labels.bincount()[data.labels] > 1).sum() >= LEAST_HELD_OUT_IMAGES:
            helps = self._held_out_error("second", prompted, data) < self._held_out_error("first", plain, data)
        else:  # too few to tell
            helps = method.tasks[0].images >= TRUSTED_FIRST_TASK and len(method.tasks[0].class_names) > 1
        if not helps:
            return plain
        method.memory |= {
            name.replace("/second/", "/first/"): tensor for name, tensor in method.memory.items() if "/second/" in name
        }
        method.memory["statistics/evidence"] = calibration.no_evidence()
        method.share({"statistics/query_is_prompted": torch.tensor(True)})
        return prompted

    def learn(self, data: TaskData) -> None:
        """Add the newest task, whose prompt is final."""
        method, memory = self.method, self.method.memory
        if len(method.tasks) == 1:
            signs = random_signs(method.backbone.image.feature_size, self.config.projection_size)
            method.share({"statistics/projection": signs})
        statistics = self._statistics("first", data.query_chunks())
        ridge, counts = self._keep("first", statistics), statistics.counts
        evidence = memory.get("statistics/evidence", calibration.no_evidence())
        rows = _held_out_rows(data, counts)
        if len(counts) > 1 and len(rows):
            scores = ridge.held_out_scores(self._expand(data.queries[rows]), data.labels[rows])
            evidence = calibration.add_evidence(evidence, scores, data.labels[rows])
        memory["statistics/evidence"] = evidence
        method.share({"statistics/scale": torch.tensor(calibration.fitted_scale(evidence))})
        if method.prompts_images:
            newest = method.tasks[-1].index
            stream = data.stream(lambda pixels: method.encode(pixels, _first_task(pixels) + newest))
            batches = ((features, data.labels[list(rows)]) for rows, features in stream)
            self._keep("second", self._statistics("second", _in_chunks(batches)))

    def regroup(self, destinations: Tensor) -> None:
        """Classes were merged or retired. A merged class is exactly as if its images had always had one name."""
        for name in ("first", "second") if self.method.prompts_images else ("first",):
            statistics = ClassStatistics.restore(self.method.memory, f"statistics/{name}", len(destinations), self.size)
            self._keep(name, statistics.regrouped(destinations))

    def classify(self, pixel_values: Tensor) -> Tensor:
        queries, logits = self.first_pass(pixel_values)
        if not len(rows := self.is_unsure(logits).nonzero().flatten()):
            return logits
        return logits.index_copy(0, rows, self.second_pass(pixel_values[rows], queries[rows], logits[rows]))

    def first_pass(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, and their logits."""
        queries = self.method.features(pixel_values, _first_task(pixel_values) if self.query_is_prompted else None)
        return queries, self._logits("first", queries)

    def is_unsure(self, logits: Tensor) -> Tensor:
        threshold = self.config.second_pass_threshold
        return logits.softmax(dim=1).amax(dim=1) < (math.inf if threshold == 1 else threshold)

    def second_pass(self, pixel_values: Tensor, queries: Tensor, logits: Tensor) -> Tensor:
        method = self.method
        if method.prompts_images:
            tasks = method.latest_tasks()[logits.argmax(dim=1)]
            logits = (logits + self._logits("second", method.features(pixel_values, tasks))) / 2
        return method.reconsider(queries, logits)

    def _logits(self, name: str, features: Tensor) -> Tensor:
        shared = self.method.shared
        with torch.autocast(features.device.type, enabled=False):
            return shared["statistics/scale"] * self._expand(features) @ shared[f"statistics/{name}/weights"].T

    def _expand(self, features: Tensor) -> Tensor:
        """The unit feature beside |x·w| for random w. That spans relu(x·w) and relu(-x·w), at half their size."""
        projection, unit = self.method.shared["statistics/projection"], F.normalize(features, dim=-1)
        random = (unit @ projection.to(unit)).abs() / max(1, projection.shape[1]) ** 0.5
        return torch.cat([unit, random], dim=1)

    def _statistics(self, name: str, batches: Iterable[tuple[Tensor, Tensor]]) -> ClassStatistics:
        classes = len(self.method.class_names)
        statistics = ClassStatistics.restore(self.method.memory, f"statistics/{name}", classes, self.size)
        for features, labels in batches:
            statistics.add(self._expand(features), labels)
        return statistics

    def _ridge(self, statistics: ClassStatistics) -> Ridge:
        penalty = PENALTY * max(statistics.variance, 1e-6)  # one image alone has no variance
        return Ridge(statistics, penalty, uniform_priors=self.config.priors == "uniform")

    def _keep(self, name: str, statistics: ClassStatistics) -> Ridge:
        ridge = self._ridge(statistics)
        self.method.memory |= statistics.tensors(f"statistics/{name}")
        self.method.share({f"statistics/{name}/weights": ridge.weights})
        return ridge

    def _held_out_error(self, name: str, features: Tensor, data: TaskData) -> float:
        data = copy.copy(data)
        data.queries = features
        statistics = self._statistics(name, data.query_chunks())
        rows = _held_out_rows(data, statistics.counts)
        scores = self._ridge(statistics).held_out_scores(self._expand(features[rows]), data.labels[rows])
        return float((scores - F.one_hot(data.labels[rows], scores.shape[1])).square().sum())


def _first_task(pixel_values: Tensor) -> Tensor:
    return pixel_values.new_zeros(pixel_values.shape[0], dtype=torch.long)


def _in_chunks(batches: Iterator[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each addition rewrites the whole Gram matrix, so several batches share one."""
    while chunk := list(islice(batches, 16)):
        features, labels = zip(*chunk, strict=True)
        yield torch.cat(features), torch.cat(labels)


def _held_out_rows(data: TaskData, counts: Tensor) -> Tensor:
    """Evenly spread images whose class would still exist without them."""
    rows = (counts[data.labels] > 1).nonzero().flatten()
    return rows[:: 1 + max(0, len(rows) - 1) // HELD_OUT_IMAGES]
