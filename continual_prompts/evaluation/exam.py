"""Putting labelled images to a model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.images.preprocessing import Preprocessing
from ..data.labelled import LabelledImages
from ..data.names import refuse_lookalikes
from ..data.passes import TaskImages
from ..predicting.cache import CachedBatch, Caches, FeatureCache
from ..predicting.predictor import Predictor
from ..state.task import ids_of
from ..utils.processes import Processes


class Verdicts(NamedTuple):
    """All are [images], on the CPU."""

    answers: Tensor  # class ids
    scores: Tensor
    distances: Tensor
    partial: dict[str, Tensor]  # the answers of each of the method's partial classifiers


class Exam(NamedTuple):
    """Some images, and a model in one state."""

    predictor: Predictor
    data: TaskImages  # with the label -1 for a class that the model lacks
    caches: Caches | None

    def verdicts(self, rows: Tensor, candidates: Tensor | None = None) -> Verdicts:
        """About the images in `rows`, among all classes or those whose ids are `candidates`."""
        candidates = torch.arange(len(self.predictor.state.class_names)) if candidates is None else candidates
        on_device = candidates.to(self.data.device)
        partial_names: list[str] = []

        def judge(predictor: Predictor, pixel_values: Tensor) -> Tensor:
            logits, distances, partial = predictor.answer(pixel_values)
            partial_names[:] = partial
            scores = logits[:, on_device].float().softmax(dim=1).amax(dim=1)
            places = [one[:, on_device].argmax(dim=1) for one in (logits, *partial.values())]
            return torch.stack([scores, distances, *(place.float() for place in places)], dim=1)

        scores, distances, *places = self.ask(rows, judge).T.contiguous()
        answers, *partial_answers = (candidates[place.long()] for place in places)
        names = self.data.processes.gather(partial_names)[-1]  # the last process is the one that always gets an image
        return Verdicts(answers, scores, distances, dict(zip(names, partial_answers, strict=True)))

    def ask(self, rows: Tensor, question: Callable[[Predictor, Tensor], Tensor]) -> Tensor:
        """The `question` about each batch of the images in `rows`, to a predictor that looks their features up."""

        def encode(pixel_values: Tensor, hashes: Sequence[int]) -> Tensor:
            batch = None if self.caches is None else CachedBatch(self.caches, pixel_values, hashes)
            return question(self.predictor.with_cache(batch), pixel_values)

        return self.data.encode_by_hash(encode, rows.tolist())


class Examiner:
    """It shares the images among its `processes`, and keeps their features for the next exam."""

    def __init__(self, preprocessing: Preprocessing, processes: Processes) -> None:
        self.preprocessing = preprocessing
        self.processes = processes
        self._caches: dict[int, Caches] = {}

    def exam(self, predictor: Predictor, images: LabelledImages) -> Exam:
        state = predictor.state
        device = predictor.method.backbone.device
        self.processes.check_agree((images.digest, state.task_names, state.class_names))
        refuse_lookalikes(images.class_names, known=state.class_names)
        data = TaskImages(images, ids_of(images.labels, state.class_names), self.preprocessing, device, self.processes)
        # After an undo, a task's number stands for another prompt.
        undone = sum(change.startswith("undo ") for change in state.history)
        self._caches = {undone: self._caches.get(undone, defaultdict(FeatureCache))}
        return Exam(predictor, data, None if torch.is_autocast_enabled(device.type) else self._caches[undone])
