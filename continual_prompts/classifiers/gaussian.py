"""`classifier="gaussian"`: each class is a Gaussian, and the nearest one is the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.lazy import Lazy
from ..utils.tensors import Tensors, from_group, into_group
from .base import Classifier, ClassifierTensors, TaskFeatures
from .misfit import fitted_readout, misfit_weight, misfits
from .moments import Drift, Moments, Parts
from .whitening import whitening_of

DIRECTIONS = 8  # the main ones of each class's own scatter
OWN_COVARIANCE = 0.1  # the weight of a class's own directions, beside the pooled covariance
MEAN_SHRINKAGE = 0.15  # towards the centre of all classes, where unseen images lie more often than learned ones
TAIL = 4.0  # a class's odds fall with this power of its lag, since real features stray further than Gaussian ones
SPACING_CLASSES = 256  # are sampled to measure the spacing, so that solving stays linear in the classes
FOLDS = 5
RIVALS = 100  # earlier classes, at most, have their own directions when held-out images are scored
OWN_DISTANCE = 0.6  # about an image's squared distance to its own class, for each dimension, after the shrinkage
LEAST_DISTANCE = 1e-3  # taking off a mean's expected error may leave less than 0
NO_MISFIT = (torch.empty(0), torch.empty(0))
UNREACHABLE = 1e20  # the squared distance to a class that has no images yet


class Gaussians(NamedTuple):
    """The solved classes. With z = (x - centre) @ whitening, the squared distance of a unit feature x to class c is

        |z - m|² - |D (z - m)|² + a constant of the class,

    where m is its mean and D its directions. The second term is Woodbury's identity for its own covariance.
    """

    centre: Tensor  # [size]
    whitening: Tensor  # [size, size]
    means: Tensor  # [classes, size]
    directions: Tensor  # [classes, rank, size]
    offsets: Tensor  # [classes, rank]: D m
    biases: Tensor  # [classes]: the part of the distance that does not depend on x
    spacing: Tensor  # the mean squared distance from a class to the nearest other one
    counts: Tensor  # [classes]
    readout: Tensor  # [classes, size], for the misfit; empty in format 2, whose calibrated limits are without it
    usual_misfit: Tensor

    @classmethod
    def solve(cls, moments: Moments, parts: Parts = (), *, only_scores: bool = False) -> Self:
        whitening, spread, _ = whitening_of([moments], parts)
        counts = moments.counts.clamp(min=1)
        has_images = moments.counts > 0
        centre = moments.means.sum(dim=0) / has_images.sum().clamp(min=1)
        means = (1 - MEAN_SHRINKAGE) * (moments.means - centre) @ whitening

        directions = moments.main_directions(whitening, DIRECTIONS)
        owners = moments.owners.unique()
        directions[owners] @= whitening
        weights = OWN_COVARIANCE / (counts - 1).clamp(min=1).view(-1, 1, 1)
        directions *= (weights / (1 + weights * directions.norm(dim=2, keepdim=True).square())).sqrt()
        offsets = (directions @ means.unsqueeze(2)).squeeze(2)

        # A mean of n images is off by spread / n on average, which would otherwise count against rare classes.
        biases = means.square().sum(dim=1) - (1 - MEAN_SHRINKAGE) ** 2 * spread / counts
        biases = biases.where(has_images, UNREACHABLE)
        spacing = _spacing(means[has_images])
        misfit = NO_MISFIT if only_scores else fitted_readout(means / (1 - MEAN_SHRINKAGE), has_images, spacing)
        return cls(centre, whitening, means, directions, offsets, biases, spacing, moments.counts, *misfit)

    def halved(self) -> Self:
        """With its large tensors in float16."""
        largest = torch.finfo(torch.float16).max
        whitening = self.whitening.half() if self.whitening.abs().max() < largest else self.whitening
        return self._replace(whitening=whitening, directions=self.directions.half())

    def whitened(self, features: Tensor) -> Tensor:
        return (F.normalize(features, dim=-1) - self.centre) @ self.whitening.float()

    def class_means(self) -> Tensor:
        """[classes, size], as they were before shrinking and whitening."""
        unshrunk = self.means / (1 - MEAN_SHRINKAGE)
        return self.centre + torch.linalg.solve_triangular(self.whitening.float(), unshrunk, upper=True, left=False)

    def familiarity(self, features: Tensor) -> Tensor:
        """[images, 1], from -1 to 1. It is above 0 within half the spacing of where a class's own images lie."""
        whitened = self.whitened(features)
        nearest = torch.cdist(whitened, self.means[self.counts > 0]).square().amin(dim=1, keepdim=True)
        border = OWN_DISTANCE * len(self.centre) + self.spacing / 2
        knows_spread = self.counts.sum() > 1
        return knows_spread * (border / nearest).log().clamp(-1, 1)

    def judge(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, and the distance from all classes, at which a class's own images lie about 1 away.

        A score is minus the squared distance, in units of the spacing, and shrunk for an image that is far from all.
        """
        whitened = self.whitened(features)
        along = whitened @ self.directions.flatten(0, 1).float().T - self.offsets.flatten()
        forgiven = along.square().unflatten(1, self.offsets.shape).sum(dim=2)
        closeness = 2 * whitened @ self.means.T - self.biases + forgiven  # without the |z|² that all classes share
        distances = (whitened.square().sum(dim=1) - closeness.amax(dim=1)) / len(self.centre)
        remoteness = distances.clamp(min=1).unsqueeze(1)  # a Gaussian's own points lie about 1 away
        scores = closeness / (self.spacing * remoteness)
        return scores, self._with_misfit(distances, whitened, scores) if self.readout.numel() else distances

    def _with_misfit(self, distances: Tensor, whitened: Tensor, scores: Tensor) -> Tensor:
        """The Mahalanobis `distances`, each raised towards its image's misfit where that is larger."""
        has_images = self.counts > 0
        answers = scores.argmax(dim=1, keepdim=True)
        means = self.means[answers[:, 0]] / (1 - MEAN_SHRINKAGE)
        reach = (whitened * means).sum(dim=1) / means.square().sum(dim=1).clamp(min=1e-9)
        misfit = misfits(whitened @ self.readout.T, answers, reach, has_images) / self.usual_misfit
        distances = distances.clamp(min=LEAST_DISTANCE)
        return distances * (misfit / distances).clamp(min=1.0) ** misfit_weight(has_images)


class Term(NamedTuple):
    """One task's part of the classifier."""

    moments: Lazy[Moments]  # with a row for each of the task's classes, in the features as the task left them
    drift: Lazy[Drift | None]  # from the features before the task to those after it
    class_ids: Tensor

    @classmethod
    def of(cls, moments: Moments, class_ids: Tensor, drift: Drift | None = None) -> Self:
        return cls(Lazy.of(moments), Lazy.of(drift), class_ids)

    @classmethod
    def restored(cls, saved: Lazy[Tensors], name: str, class_ids: Tensor) -> Self:
        def drift(tensors: Tensors) -> Drift | None:
            parts = from_group("drift", tensors)
            return Drift(**parts) if parts else None

        return cls(saved.map(lambda tensors: Moments(**from_group(name, tensors))), saved.map(drift), class_ids)

    def holding(self, moments: Moments) -> Self:
        return self._replace(moments=Lazy.of(moments))

    def tensors(self, name: str) -> Tensors:
        drift = self.drift.get()
        return into_group(name, self.moments.get()._asdict()) | into_group("drift", drift._asdict() if drift else {})


def in_newest_features(terms: Sequence[Term], drift: Drift | None = None) -> list[tuple[Moments, Tensor]]:
    """Each term's moments and class ids, after the drifts of all later terms and then a last `drift`."""
    moved = []
    for term in reversed(terms):
        moments = term.moments.get()
        moved.append((moments.moved(drift) if drift else moments, term.class_ids))
        if own_drift := term.drift.get():
            drift = own_drift.then(drift) if drift else own_drift
    return moved[::-1]


@dataclass(frozen=True)
class GaussianClassifier(Classifier):
    """Keeps each task's moments apart, and is solved from their sum."""

    # Scores are in units of the classes' spacing, so nearly the same scale suits every data set. It is trusted over
    # held-out training images that ask for a surer one: they often share their scenes with the rest, and flatter it.
    usual_scale = 12.0
    caution = 0.08
    trusts_first_prompt = True
    is_editable = True
    takes_names = True

    uniform_priors: bool
    parts: Parts = ()
    terms: tuple[Term, ...] = ()
    solution: Gaussians | None = None

    @property
    def gaussians(self) -> Gaussians:
        assert self.solution is not None, "no task has been learned"
        return self.solution

    def judge(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.gaussians.judge(features)

    def logits(self, scores: Tensor, scale: Tensor) -> Tensor:
        lags = scores.amax(dim=1, keepdim=True) - scores
        logits = -TAIL * torch.log1p(scale * lags / TAIL)
        if not self.uniform_priors:
            logits = logits + self.gaussians.counts.clamp(min=1).float().log()
        return logits.log_softmax(dim=1)

    def counts(self) -> Tensor:
        return self.solution.counts if self.solution else torch.empty(0)

    def class_means(self) -> Tensor:
        return self.gaussians.class_means()

    def own_scores(self) -> Tensor:
        """Each class's own spacing, against the mean one."""
        has_images = self.counts() > 0
        means = self.gaussians.means[has_images]
        gaps = _gaps(means, _sample(means))
        return torch.ones(len(has_images)).masked_scatter(has_images, (gaps / gaps.mean()).float())

    def without_rivals(self, scores: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
        """The spacing grows where the rival was the nearest class."""
        means = self.gaussians.means
        distances = torch.cdist(means[labels], means).square().clamp(min=1e-3).scatter(1, labels[:, None], UNREACHABLE)
        growth = distances.scatter(1, rivals[:, None], UNREACHABLE).amin(dim=1) / distances.amin(dim=1)
        return super().without_rivals(scores / growth.unsqueeze(1), labels, rivals)

    def learn(self, task: TaskFeatures, held_out: Tensor) -> tuple[Self, Tensor]:
        earlier = self._earlier(task.drift)
        moments = _moments_of(task)
        # The main directions are chosen in the whitening that all tasks so far give.
        moments = moments.reduced(whitening_of([*earlier, moments], self.parts).matrix)
        terms = (*self.terms, Term.of(moments, task.class_ids, task.drift))
        solution = Gaussians.solve(_joined(earlier, moments, task.class_ids), self.parts)
        learned = replace(self, terms=terms, solution=solution)

        scores = torch.empty(len(held_out), len(learned.counts()))
        rivals = self._trimmed(earlier, task.features[held_out])
        by_class = task.labels[held_out].argsort(stable=True)  # so that no fold takes all of a class's images
        for fold in range(min(FOLDS, len(held_out))):
            places = by_class[fold::FOLDS]
            rows = held_out[places]
            others = task.where(torch.ones_like(task.labels, dtype=torch.bool).index_fill(0, rows, False))
            scores[places] = self._scores(rivals, others, task.features[rows])
        return learned, scores

    def trial(self, task: TaskFeatures, asked: Tensor) -> Tensor:
        """The scores that the features `asked` would get after learning `task`."""
        return self._scores(self._trimmed(self._earlier(task.drift), asked), task, asked)

    def _earlier(self, drift: Drift | None) -> list[Moments]:
        """All that it has learned, if anything, after `drift`."""
        return [self._total.moved(drift) if drift else self._total] if self.terms else []

    def _trimmed(self, earlier: list[Moments], asked: Tensor) -> list[Moments]:
        """With directions only for the classes that come nearest to the features `asked`. They are slow to solve."""
        if len(self.counts()) <= RIVALS or not len(asked):
            return earlier
        scores, _ = self.judge(asked)
        rivals = (scores - scores.amax(dim=1, keepdim=True)).amax(dim=0).topk(RIVALS).indices
        (moments,) = earlier
        is_kept = torch.isin(moments.owners, rivals)
        return [moments._replace(directions=moments.directions[is_kept], owners=moments.owners[is_kept])]

    def _scores(self, earlier: list[Moments], task: TaskFeatures, asked: Tensor) -> Tensor:
        moments = _joined(earlier, _moments_of(task), task.class_ids)
        return Gaussians.solve(moments, self.parts, only_scores=True).judge(asked)[0]

    def prefers_prompt(self, plain: Tensor, prompted: Tensor, labels: Tensor, *, is_trusted: bool) -> bool:
        """By mistakes, since each kind of feature has its own spacing. A task that is easy both ways shows nothing."""
        gains = (prompted.argmax(dim=1) == labels).int() - (plain.argmax(dim=1) == labels).int()
        noise = 2 * gains.abs().sum().sqrt()  # two standard deviations of their sum, by McNemar's test
        return bool(gains.sum() >= -noise if is_trusted else gains.sum() > 0)

    def regrouped(self, destinations: Tensor) -> Self:
        terms = []
        for moments, drift, class_ids in self.terms:
            class_ids = F.pad(destinations, (1, 0), value=-1)[1 + class_ids]  # what was retired stays so
            terms.append(Term(Lazy.of(moments.get().without(class_ids < 0)), drift, class_ids))
        return self.of_terms(terms)

    def of_terms(self, terms: Sequence[Term]) -> Self:
        """The classifier that is solved from these `terms`, in place of its own."""
        solution = Gaussians.solve(Moments.sum(in_newest_features(terms)), self.parts)
        return replace(self, terms=tuple(terms), solution=solution)

    def moments(self) -> Moments | None:
        return self._total if self.terms else None

    @cached_property
    def _total(self) -> Moments:
        """A task needs it several times, and it takes longer with every task."""
        return Moments.sum(in_newest_features(self.terms))

    def ready(self, device: torch.device) -> Self:
        return replace(self, solution=self.solution and Gaussians(*(part.to(device) for part in self.solution)))

    def compacted(self) -> Self:
        return replace(self, terms=(), solution=self.gaussians.halved())

    def tensors(self, name: str) -> ClassifierTensors:
        by_task = [Lazy(partial(term.tensors, name)) for term in self.terms]
        return ClassifierTensors(into_group(name, self.gaussians._asdict()), Lazy(dict), by_task)

    def restored(self, saved: ClassifierTensors, name: str, class_ids: Sequence[Tensor]) -> Self:
        terms = tuple(Term.restored(tensors, name, ids) for tensors, ids in zip(saved.by_task, class_ids, strict=True))
        parts = {"readout": torch.empty(0), "usual_misfit": torch.empty(0)} | from_group(name, saved.predicting)
        solution = Gaussians(*(parts[part] for part in Gaussians._fields))
        return replace(self, terms=terms, solution=solution)


def _moments_of(task: TaskFeatures) -> Moments:
    """With a row for each of the task's classes."""
    ids, places = task.class_ids.sort()
    return Moments.of(F.normalize(task.features), places[torch.searchsorted(ids, task.labels)], len(ids))


def _joined(earlier: list[Moments], moments: Moments, class_ids: Tensor) -> Moments:
    return Moments.sum([*((one, torch.arange(len(one.counts))) for one in earlier), (moments, class_ids)])


def _spacing(means: Tensor) -> Tensor:
    return _gaps(_sample(means), means).mean().float() if len(means) else torch.tensor(1.0)


def _sample(means: Tensor) -> Tensor:
    return means[:: 1 + max(0, len(means) - 1) // SPACING_CLASSES]


def _gaps(means: Tensor, others: Tensor) -> Tensor:
    """The squared distance from each of the `means` to the second nearest of the `others`, as it may be the nearest."""
    if len(others) < 2:
        return torch.ones(len(means))
    return torch.cdist(means.double(), others.double()).kthvalue(2).values.square().clamp(min=1e-3)
