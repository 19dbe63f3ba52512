"""What the Gaussian classifier keeps of a task's features, how it follows them, and its sum over tasks."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .class_sums import from_triangle, sum_by_class, to_triangle

DRIFT_PENALTY = 0.3  # on the distance from the identity, so that directions which no image spans stay as they are
KEPT_DIRECTIONS = 16  # of each class: twice as many as are solved, so that the main ones are still known after `less`
CHUNK_ROWS = 8192  # are decomposed at a time, which bounds the memory

Parts = tuple[int, ...]  # the sizes of a feature's parts, which lie side by side; empty if it is all one


class Drift(NamedTuple):
    """A map between two kinds of features: an image whose unit feature was x now has about `turned(x) + shift`.

    It follows a task's change, takes a site's features to those of a combined model, and one base's to another's.
    """

    matrix: Tensor  # turns the feature's first part: within one base, the middle layers' move too little to need it
    shift: Tensor  # [size]

    @classmethod
    def fit(cls, before: Tensor, after: Tensor, parts: Parts = (), *, same_base: bool = True) -> Self:
        """By ridge regression, from the same images' features [images, size] before and after."""
        size, *others = parts or before.shape[1:]
        before = F.normalize(before).double()
        after = F.normalize(after).double()
        prior = torch.eye(size).double() if same_base else before.new_zeros(before.shape[1], after.shape[1])
        inputs, outputs = prior.shape
        centred = (before - before.mean(dim=0))[:, :inputs]
        penalty = DRIFT_PENALTY / (1 + len(others))  # which is the first part's squared length
        gram = centred.T @ centred + penalty * torch.eye(inputs, dtype=torch.float64)
        change = torch.linalg.solve(gram, centred.T @ (after[:, :outputs] - before[:, :inputs] @ prior))
        unshifted = cls(prior + change, torch.empty(0))
        shift = after.mean(dim=0) - unshifted.turned(before.mean(dim=0))
        return cls(unshifted.matrix.float().contiguous(), shift.float())

    def __call__(self, rows: Tensor) -> Tensor:
        return self.turned(rows) + self.shift

    def turned(self, rows: Tensor) -> Tensor:
        first, rest = rows.tensor_split([len(self.matrix)], dim=-1)
        return torch.cat([first @ self.matrix, rest], dim=-1)

    def inverse(self) -> Self:
        back = self._replace(matrix=torch.linalg.inv(self.matrix.double()).float().contiguous())
        return back._replace(shift=-back.turned(self.shift))

    def then(self, later: "Drift") -> Self:
        """This drift, followed by a `later` one."""
        return type(self)(self.matrix @ later.matrix, later(self.shift))


class Moments(NamedTuple):
    """The first and second moments of unit features, by class. A scatter is a sum of residuals' outer products."""

    counts: Tensor  # [classes]; a class of 0 images has no part in the rest
    means: Tensor  # [classes, size]
    directions: Tensor  # [rows, size]; the outer products of a class's rows add up to the main part of its scatter
    owners: Tensor  # [rows]: each direction's class
    scatter: Tensor  # of all classes together: a triangle [size × (size + 1) / 2], or factors [rank, size] if smaller
    freedom: Tensor  # the scatter's degrees of freedom: its images, less its classes

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, classes: int) -> Self:
        """With every residual as a direction and as a factor, until they are `reduced`."""
        counts = labels.bincount(minlength=classes)
        means = _weighted_means(features, torch.ones_like(labels), labels, classes)
        residuals = features - means[labels]
        freedom = len(labels) - counts.count_nonzero()
        return cls(counts, means, residuals, labels, residuals, freedom)

    @classmethod
    def sum(cls, terms: Sequence[tuple["Moments", Tensor]]) -> Self:
        """From tasks' moments, each with its `class_ids`. A class in several is as if it had come in one."""
        counts = torch.cat([moments.counts for moments, _ in terms])
        present = counts > 0
        counts = counts[present]
        class_ids = torch.cat([ids for _, ids in terms])[present]
        means = torch.cat([moments.means for moments, _ in terms])[present]
        classes = int(torch.cat([ids for _, ids in terms]).max()) + 1
        total_means = _weighted_means(means, counts, class_ids, classes)

        # Where a class has several means, their spread belongs to its scatter.
        shares = class_ids.bincount(minlength=classes)
        is_share = shares[class_ids] > 1
        offsets = counts[is_share].sqrt().unsqueeze(1) * (means[is_share] - total_means[class_ids[is_share]])
        return cls(
            counts=sum_by_class(counts, class_ids, classes),
            means=total_means,
            directions=torch.cat([offsets, *(moments.directions for moments, _ in terms)]),
            owners=torch.cat([class_ids[is_share], *(ids[moments.owners] for moments, ids in terms)]),
            scatter=_joined([offsets, *(moments.scatter for moments, _ in terms)]),
            freedom=sum(moments.freedom for moments, _ in terms) + (shares - 1).clamp(min=0).sum(),
        )

    def plus(self, features: Tensor, labels: Tensor, whitening: Tensor) -> Self:
        """With further images, whose `labels` may go on to further classes."""
        classes = max(len(self.counts), int(labels.max()) + 1)
        own = (self, torch.arange(len(self.counts)))
        return self.sum([own, (self.of(features, labels, classes), torch.arange(classes))]).reduced(whitening)

    def less(self, features: Tensor, labels: Tensor, whitening: Tensor) -> Self:
        """Without some of its images. All is exact but the directions, of which only the main ones were kept."""
        gone = self.of(features, labels, len(self.counts))
        counts = self.counts - gone.counts
        sums = self.counts.unsqueeze(1) * self.means.double() - gone.counts.unsqueeze(1) * gone.means.double()
        means = (sums / counts.clamp(min=1).unsqueeze(1)).float() * (counts > 0).unsqueeze(1)

        # The scatter loses the images' own, and that between their mean and the mean of those that stay.
        split = ((counts > 0) & (gone.counts > 0)).nonzero().flatten()
        weights = (counts * gone.counts / self.counts)[split].sqrt()
        lost_rows = torch.cat([gone.directions, weights.unsqueeze(1) * (means - gone.means)[split]])
        lost_owners = torch.cat([gone.owners, split])
        scatter, freedom = pooled_scatter([self])
        freedom -= int(gone.freedom) + len(split)

        is_untouched = gone.counts[self.owners] == 0
        directions = [self.directions[is_untouched]]
        owners = [self.owners[is_untouched]]
        for label in split:
            rows = _difference(self.directions[self.owners == label], lost_rows[lost_owners == label], whitening)
            directions.append(rows[: counts[label] - 1])
            owners.append(label.repeat(len(directions[-1])))
        scatter = _packed(to_triangle(scatter - _outer_products(lost_rows)), freedom)
        return type(self)(counts, means, torch.cat(directions), torch.cat(owners), scatter, torch.tensor(freedom))

    def main_directions(self, whitening: Tensor, most: int) -> Tensor:
        """[classes, at most `most`, size], padded with zeros. After `whitening` they are orthogonal."""
        size = self.means.shape[1]
        row_counts = self.owners.bincount(minlength=len(self.counts))
        starts = row_counts.cumsum(0) - row_counts
        order = self.owners.argsort(stable=True)
        rank = min(most, size, max([1, *(self.counts - 1).tolist()]))
        main = self.means.new_zeros(len(self.counts), rank, size)
        for count in row_counts[row_counts > 0].unique().tolist():  # classes with equally many rows share a batch
            for classes in (row_counts == count).nonzero().flatten().split(max(1, CHUNK_ROWS // count)):
                rows = self.directions[order[starts[classes, None] + torch.arange(count)]]  # [classes, count, size]
                if count > size:
                    rows = torch.linalg.qr(rows, mode="r").R  # fewer rows, with the same scatter
                whitened = rows @ whitening
                mixtures = torch.linalg.eigh(whitened @ whitened.mT).eigenvectors.flip(-1)[..., :rank]
                main[classes, : mixtures.shape[-1]] = mixtures.mT @ rows
        return main

    def reduced(self, whitening: Tensor) -> Self:
        """As they are kept: with only the directions that weigh most after `whitening`, and no image's residual."""
        main = self.main_directions(whitening, KEPT_DIRECTIONS)
        is_spanned = torch.arange(main.shape[1]) < (self.counts - 1).unsqueeze(1)
        owners = is_spanned.nonzero()[:, 0].contiguous()
        scatter = _packed(self.scatter, int(self.freedom))
        return self._replace(directions=main[is_spanned], owners=owners, scatter=scatter)

    def moved(self, drift: Drift) -> Self:
        """The moments that the same images have after `drift`."""
        if self.scatter.ndim == 1:
            scatter = to_triangle(drift.turned(drift.turned(from_triangle(self.scatter.float(), len(drift.shift))).T))
        else:
            scatter = drift.turned(self.scatter)
        return self._replace(means=drift(self.means), directions=drift.turned(self.directions), scatter=scatter)

    def without(self, retired: Tensor) -> Self:
        """Less the classes in the mask `retired`. Their share of the scatter stays, unless no other class has one."""
        counts = self.counts * ~retired
        kept = ~retired[self.owners]
        moments = self._replace(
            counts=counts,
            means=self.means.masked_fill(retired.unsqueeze(1), 0),
            directions=self.directions[kept],
            owners=self.owners[kept],
        )
        if (counts > 1).any():
            return moments
        return moments._replace(scatter=self.means.new_empty(0, self.means.shape[1]), freedom=torch.tensor(0))


def pooled_scatter(terms: Sequence[Moments]) -> tuple[Tensor, int]:
    """The sum of the terms' scatters, in float64 [size, size], and its degrees of freedom."""
    size = terms[0].means.shape[1]
    scatter = _joined([torch.empty(0, size), *(term.scatter for term in terms)])
    square = from_triangle(scatter, size) if scatter.ndim == 1 else _outer_products(scatter)
    return square, sum(int(term.freedom) for term in terms)


def _joined(scatters: Sequence[Tensor]) -> Tensor:
    """Their sum: factors while those are few, and otherwise a triangle in float64. At least one must be factors."""
    factors = torch.cat([one for one in scatters if one.ndim == 2])
    triangles = [one.double() for one in scatters if one.ndim == 1]
    if not triangles and 2 * len(factors) <= factors.shape[1]:
        return factors
    return sum(triangles, to_triangle(_outer_products(factors)))


def _weighted_means(rows: Tensor, weights: Tensor, class_ids: Tensor, classes: int) -> Tensor:
    sums = sum_by_class(rows.double() * weights.unsqueeze(1), class_ids, classes)
    return (sums / sum_by_class(weights, class_ids, classes).clamp(min=1).unsqueeze(1)).float()


def _outer_products(rows: Tensor) -> Tensor:
    """Their sum, in float64."""
    total = torch.zeros(rows.shape[1], rows.shape[1], dtype=torch.float64)
    for chunk in rows.split(CHUNK_ROWS):
        total.addmm_(chunk.double().T, chunk.double())
    return total


def _difference(rows: Tensor, lost_rows: Tensor, whitening: Tensor) -> Tensor:
    """The main directions, largest first, of what is positive in the scatter of `rows` less that of `lost_rows`."""
    all_rows = torch.cat([rows, lost_rows])
    signs = torch.cat([torch.ones(len(rows)), -torch.ones(len(lost_rows))])
    basis, coordinates = torch.linalg.qr((all_rows @ whitening).T)
    values, vectors = torch.linalg.eigh(coordinates * signs @ coordinates.T)
    whitened = (basis @ vectors * values.clamp(min=0).sqrt()).T.flip(0)[: len(rows)]
    return torch.linalg.solve_triangular(whitening, whitened, upper=True, left=False)


def _packed(scatter: Tensor, rank: int) -> Tensor:
    """In float32, as the smaller of a triangle and factors. The factors are eigenvectors, and no image's residual."""
    size = scatter.shape[1] if scatter.ndim == 2 else math.isqrt(2 * len(scatter))
    if 2 * rank > size:
        return (scatter if scatter.ndim == 1 else to_triangle(_outer_products(scatter))).float()
    if scatter.ndim == 2:  # its rows are far fewer than its columns, so this is the quicker decomposition
        rows = scatter.double()
        factors = torch.linalg.eigh(rows @ rows.T).eigenvectors.T @ rows
    else:
        values, vectors = torch.linalg.eigh(from_triangle(scatter, size))
        factors = (vectors * values.clamp(min=0).sqrt()).T
    return factors[max(0, len(factors) - rank) :].float().contiguous()
