"""Teaching another base what a model knows, from unlabelled images.

The old model labels the images, and the new base's neighbours correct it. The new base adapts to those labels.
Each class's mean then comes from its images, and from the old mean by a map, which is all that an unseen class has.
"""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones.lora import joined_lora
from ..classifiers.gaussian import GaussianClassifier, Gaussians, Term, in_newest_features
from ..classifiers.moments import Drift, Moments
from ..classifiers.whitening import whitening_of
from ..data.labelled import LabelledImages
from ..data.passes import TaskImages
from ..editing.ledger import Entry
from ..evaluation.exam import Exam
from ..learning.active_task import encoded
from ..methods.base import Look, Method, showing
from ..predicting.predictor import Predictor
from ..state.model_state import (
    ADAPTED,
    BY_NAME,
    CARRIED,
    DATA_DIGEST,
    ORIGIN,
    SHOWN,
    WELL_SHOWN,
    FinishedTask,
    ModelState,
)
from ..survey.findings import findings
from ..survey.heap import SURE_DISTANCE, Heap, gaussians_of
from ..utils.lazy import Lazy
from .assembly import assembled, completed

logger = logging.getLogger(__name__)

NEIGHBOURS = 5  # together they count as much as the image's own answer
CANDIDATES = 20_000  # images, at most, among which neighbours are sought
LEAST_SCORE = 0.3  # of a label, after the neighbours have had their say
MAPPED_IMAGES = 6  # a class's mapped mean counts as so many images
KEPT_SETTINGS = ("center_crop", "pixel_range", "priors")  # they are about the images, and not the base
BARELY_SHOWN = (
    "The images hardly show %d class(es): %s. They are kept, but will often be missed. "
    "Copies, and images that look like no class, were left out: %d of %d. "
    "Move again with images of them, or add a dozen with `correct` or add_examples."
)


class OldView(NamedTuple):
    """What the old model makes of the images. All is on the CPU."""

    queries: Tensor  # [images, size]
    scores: Tensor  # [images, classes]
    is_usable: Tensor  # [images]: of a known class, as far as can be told, and the first of its scene

    @classmethod
    def of(cls, exam: Exam) -> Self:
        predictor = exam.predictor
        classes = len(predictor.state.class_names)

        def question(predictor: Predictor, pixel_values: Tensor) -> Tensor:
            logits, distances, _ = predictor.answer(pixel_values)
            return torch.column_stack([logits.softmax(dim=1), distances, predictor.queries(pixel_values)])

        answers = exam.ask(torch.arange(len(exam.data)), question)
        scores, distances, queries = answers.tensor_split([classes, classes + 1], dim=1)
        is_usable = distances.flatten() <= SURE_DISTANCE
        if predictor.state.is_editable and not predictor.state.mixes_names and (gaussians := gaussians_of(predictor)):
            heap = Heap.of(predictor, queries, exam.data.images.perceptual_hashes)
            found = findings(heap, gaussians, list(predictor.state.class_names), (), budget=0)
            is_usable[[position for group in found.groups for position in group]] = False
            is_usable[[position for _, *copies in found.copies for position in copies]] = False
        return cls(queries, scores, is_usable)


def refuse_immovable(state: ModelState, method: Method[Any]) -> None:
    if state.is_inference_only:
        raise ValueError("This copy of the model only predicts. Load the whole one to move it.")
    if not state.class_names:
        raise ValueError("This model knows no classes yet, so it has nothing to move.")
    if state.classifier is None:
        raise ValueError(f'This model\'s classifier, "{method.config.classifier}", keeps no class statistics to move.')


def moved_state(
    exam: Exam, method: Method[Any], data: TaskImages, learn: Callable[[LabelledImages], ModelState]
) -> ModelState:
    """`exam` puts the images to the old model, and `data` to the new `method`, for which `learn` teaches a task."""
    source = exam.predictor.state
    old = OldView.of(exam)
    stock = encoded(method, data, None)
    labels = corrected_labels(old.scores, stock[:, : method.feature_parts[0]]).where(old.is_usable, -1)
    is_labelled = labels >= 0
    if is_labelled.sum() < len(source.class_names):
        raise ValueError(
            f"Only {int(is_labelled.sum())} of the {len(data)} images look like the model's {len(source.class_names)} "
            "classes, copies aside. Moving takes at least one for each class, and is best with a dozen."
        )
    names = [source.class_names[label] if label >= 0 else "" for label in labels.tolist()]
    named = replace(data.images, labels=names, class_names=source.class_names)
    learned = learn(named.where(is_labelled.tolist()))
    adaptation = joined_lora(learned.loras) | {ADAPTED: torch.tensor(True)} if learned.loras else {}
    adapted = showing(method, learned)
    unchanged = {} if learned.loras else {"whole": stock}
    features = {
        look: F.normalize(unchanged[look] if look in unchanged else encoded(adapted, data, None, look))
        for look in method.looks
    }
    old_means, counts = _old_classes(exam.predictor, old)
    old_offsets = _offsets(exam.predictor, old_means)
    finished = _with_records(source, counts)

    def entries_for(look: Look) -> list[Entry]:
        seen = Moments.of(features[look][is_labelled], labels[is_labelled], len(source.class_names))
        drift = Drift.fit(old.queries, features[look], exam.predictor.method.feature_parts, same_base=False)
        shares = (seen.counts / (seen.counts + MAPPED_IMAGES)).unsqueeze(1)
        seen = seen._replace(means=drift(old_means).lerp(seen.means, shares))
        return _entries(finished, seen, [*map(drift.turned, old_offsets)], method.parts_of(look))

    by_look = zip(*map(entries_for, method.looks), strict=True)
    entries = [replace(twins[0], terms=[term for twin in twins for term in twin.terms]) for twins in by_look]
    state = completed(assembled(method, entries, adaptation), [learned], [source], "move")
    if state.acceptance:  # whose distance was one in the old features
        distance = _usual_distance(features["whole"][is_labelled], labels[is_labelled], method.feature_parts)
        state = replace(state, acceptance=replace(state.acceptance, distance=distance))
    if names := state.barely_shown_classes:
        logger.warning(BARELY_SHOWN, len(names), ", ".join(map(repr, names)), int((~is_labelled).sum()), len(labels))
    return state


def corrected_labels(scores: Tensor, features: Tensor) -> Tensor:
    """From each image's `scores` and those of its neighbours by their `features`. It is -1 where they do not agree."""
    points = F.normalize(features - features.mean(dim=0))
    candidates = torch.arange(len(points))[:: 1 + len(points) // CANDIDATES]
    labels = []
    for rows in torch.arange(len(points)).split(1024):
        cosines = (points[rows] @ points[candidates].T).masked_fill(rows.unsqueeze(1) == candidates, -torch.inf)
        nearest = candidates[cosines.topk(min(NEIGHBOURS, len(candidates))).indices]
        top, classes = ((scores[rows] + scores[nearest].mean(dim=1)) / 2).max(dim=1)
        labels.append(classes.where(top >= LEAST_SCORE, -1))
    return torch.cat(labels)


def _old_classes(predictor: Predictor, old: OldView) -> tuple[Tensor, Tensor]:
    """Each one's mean and images. A class that has only a name gets the mean of the images that are most like it."""
    assert predictor.classifier is not None
    counts = predictor.classifier.main.counts().cpu().long()
    likest = F.normalize(old.scores.T + 1e-30, p=1, eps=0) @ F.normalize(old.queries)
    return predictor.classifier.main.class_means().cpu().where(counts.unsqueeze(1) > 0, likest), counts.clamp(min=1)


def _offsets(predictor: Predictor, class_means: Tensor) -> list[Tensor]:
    """For each entry, how far its own means lie from its classes'. The ridge does not know."""
    assert predictor.classifier is not None
    classifier = predictor.classifier.main
    if not isinstance(classifier, GaussianClassifier):
        return [torch.zeros_like(class_means[:1]) for task in predictor.state.entries if task.class_names]
    terms = in_newest_features(classifier.terms)
    return [(own.means - class_means[class_ids]) * (own.counts > 0).unsqueeze(1) for own, class_ids in terms]


def _usual_distance(features: Tensor, labels: Tensor, parts: Sequence[int]) -> float:
    """Within which the classes' unseen images lie. A fifth of the labelled ones tell if it is more than usual."""
    is_asked = torch.zeros_like(labels, dtype=torch.bool).index_fill(0, labels.argsort(stable=True)[1::5], True)
    if not is_asked.any():
        return SURE_DISTANCE
    moments = Moments.of(features[~is_asked], labels[~is_asked], int(labels.max()) + 1)
    _, distances = Gaussians.solve(moments, tuple(parts)).judge(features[is_asked])
    return max(SURE_DISTANCE, float(distances.quantile(0.95)))


def _with_records(state: ModelState, counts: Tensor) -> list[FinishedTask]:
    """Its entries, in which every class has its `counts` of images on record.

    Format 1 kept no hashes, and a name has no images. The first entry of such a class gets hashes that match nothing.
    """
    entries = [entry for entry in state.finished if entry.task.class_names]
    recorded = [entry.task.class_ids[entry.known["labels"]] for entry in entries if entry.known]
    missing = counts - torch.cat([torch.empty(0, dtype=torch.long), *recorded]).bincount(minlength=len(counts))
    lacking = dict(enumerate(missing.clamp(min=0).tolist()))
    complete = []
    for entry in entries:
        rows = torch.tensor([lacking.pop(class_id, 0) for class_id in entry.task.class_ids.tolist()])
        known, tensors = entry.known, entry.tensors
        if BY_NAME in tensors:  # its digest is that of no images, which every such task has
            digest = hashlib.sha256(repr(entry.task.class_names).encode()).digest()
            tensors = tensors | {DATA_DIGEST: torch.tensor(list(digest), dtype=torch.uint8)}
        if rows.any() or not known:
            generator = torch.Generator().manual_seed(int.from_bytes(tensors[DATA_DIGEST][:7].numpy().tobytes()))
            hashes = torch.randint(2**62, (int(rows.sum()),), generator=generator)
            blanks = {"hashes": hashes, "pixels": hashes, "labels": torch.repeat_interleave(rows).int()}
            known = {name: torch.cat([known.get(name, column[:0]), column]) for name, column in blanks.items()}
        complete.append(FinishedTask(entry.task, tensors, Lazy.of(known)))
    return complete


def _entries(
    finished: Sequence[FinishedTask], seen: Moments, offsets: Sequence[Tensor], parts: Sequence[int]
) -> list[Entry]:
    """The old entries with the means of `seen`, plus their `offsets`. A class's first entry gets its scatter."""
    whitening = whitening_of([seen], tuple(parts)).matrix
    is_taken = torch.zeros(len(seen.counts), dtype=torch.bool)
    entries = []
    for entry, offset in zip(finished, offsets, strict=True):
        class_ids = entry.task.class_ids
        counts = entry.known["labels"].bincount(minlength=len(class_ids))
        rows = torch.full_like(seen.counts, -1)  # of each class that this entry is the first to have
        rows[class_ids[counts > 0]] = (counts > 0).nonzero().flatten()
        rows[is_taken] = -1
        is_taken |= rows >= 0
        is_own = rows[seen.owners] >= 0
        residuals = seen.directions[is_own]
        freedom = (seen.counts[rows >= 0] - 1).clamp(min=0).sum()
        means = (seen.means[class_ids] + offset) * (counts > 0).unsqueeze(1)
        is_guessed = seen.counts[class_ids] < WELL_SHOWN  # and must not outweigh the images that come later
        counts = counts.clamp(max=MAPPED_IMAGES).where(is_guessed, counts)
        moments = Moments(counts, means, residuals, rows[seen.owners[is_own]], residuals, freedom).reduced(whitening)
        tensors = {name: entry.tensors[name] for name in (DATA_DIGEST, ORIGIN) if name in entry.tensors}
        tensors |= {CARRIED: torch.tensor(True), SHOWN: seen.counts[class_ids]}
        entries.append(Entry(entry.task, tensors, entry.known_images, [Term.of(moments, class_ids)]))
    return entries
