"""Each class as a few Gaussians, from which features like its own can be drawn."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IMAGES_PER_CENTROID = 5  # at least, on average, so that the centroids are no list of the images' features
K_MEANS_ROUNDS = 20


class Centroids(NamedTuple):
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
