"""One pass over unlabelled images."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..classifiers.gaussian import GaussianClassifier, Gaussians
from ..classifiers.whitening import USUAL_SEPARATIONS
from ..data.batches import progress_bar
from ..data.images.inputs import ImageSource
from ..data.images.pictures import Frames
from ..data.images.preprocessing import Preprocessing
from ..data.images.scenes import as_array, perceptual_hash
from ..data.passes import normalised
from ..data.squares import square_batches
from ..predicting.predictor import Predictor
from ..utils.devices import full_precision, quickest_batch_size

logger = logging.getLogger(__name__)

SURE_SCORE = 0.9
SURE_DISTANCE = 2.0  # a class's own images lie about 1 away


class Heap(NamedTuple):
    """What a model sees in the images that can be read. Each tensor has a row for each of them."""

    positions: Tensor  # among all that were given
    features: Tensor  # whitened as the classifier does it, and in float16 to save memory
    answers: Tensor  # the class of an image that the model is sure of, and -1 for the others
    hashes: np.ndarray  # perceptual
    sharpness: np.ndarray  # how much neighbouring pixels differ

    @classmethod
    def read(cls, predictor: Predictor, preprocessing: Preprocessing, images: Sequence[ImageSource]) -> Self:
        device = predictor.method.backbone.device
        batch_size = quickest_batch_size(device)
        batches = square_batches(preprocessing, images, batch_size, lambda error: logger.warning("%s Skipped.", error))
        features = torch.empty(len(images), sum(predictor.method.feature_parts), dtype=torch.float16)
        answers = torch.empty(len(images), dtype=torch.long)
        positions: list[int] = []
        hashes: list[bytes] = []
        sharpness: list[float] = []
        for batch in filter(None, progress_bar(batches, "surveying", math.ceil(len(images) / batch_size))):
            rows = slice(len(positions), len(positions) + len(batch))
            with full_precision(device):
                queries = predictor.queries(normalised(preprocessing, list(batch.values()), device))
                features[rows] = _whitened(predictor, queries).cpu()
                answers[rows] = _sure_answers(predictor, queries).cpu()
            positions += batch
            hashes += (perceptual_hash(Frames.from_array(squares)) for squares in batch.values())
            sharpness += (np.diff(squares[..., 1].astype(np.int16)).std() for squares in batch.values())
        if not positions:
            raise ValueError("None of the images can be read.")
        read = slice(len(positions))
        return cls(torch.tensor(positions), features[read], answers[read], as_array(hashes), np.array(sharpness))

    @classmethod
    def of(cls, predictor: Predictor, queries: Tensor, hashes: Sequence[bytes]) -> Self:
        """From images that have been encoded already."""
        queries = queries.to(predictor.method.backbone.device)
        features, answers = _whitened(predictor, queries).half().cpu(), _sure_answers(predictor, queries).cpu()
        return cls(torch.arange(len(queries)), features, answers, as_array(hashes), np.zeros(len(queries)))


def gaussians_of(predictor: Predictor) -> Gaussians | None:
    """None if no class has images yet."""
    if not predictor.state.class_names:
        return None
    if predictor.classifier is None or not isinstance(predictor.classifier.main, GaussianClassifier):
        raise ValueError(
            f'This model\'s classifier, "{predictor.method.config.classifier}", cannot survey images. '
            'Only a model that was created with classifier="gaussian" can.'
        )
    gaussians = predictor.classifier.main.gaussians
    return gaussians if gaussians.counts.any() else None


def _whitened(predictor: Predictor, features: Tensor) -> Tensor:
    if gaussians := gaussians_of(predictor):
        return gaussians.whitened(features).clamp(-6e4, 6e4)
    parts = F.normalize(features).split(predictor.method.feature_parts, dim=1)
    return torch.cat([weight**0.5 * part for weight, part in zip(USUAL_SEPARATIONS, parts, strict=False)], dim=1)


def _sure_answers(predictor: Predictor, queries: Tensor) -> Tensor:
    if not (predictor.classifier and gaussians_of(predictor)):
        return torch.full(queries.shape[:1], -1)
    logits, distances = predictor.classifier.judge(queries)
    scores, answers = logits.softmax(dim=1).max(dim=1)
    is_sure = (scores >= SURE_SCORE) & (distances <= SURE_DISTANCE)
    if acceptance := predictor.state.acceptance:
        is_sure &= acceptance.accepts(scores, distances)
    return answers.where(is_sure, -1)
