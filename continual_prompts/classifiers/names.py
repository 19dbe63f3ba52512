"""Classes that are known by name, alone or beside the Gaussians of their images."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.tensors import best_by_owner
from .gaussian import Gaussians

NAME_WEIGHT = 2.0  # against a class's images, if it has one image and the names always fit
ALIAS_IMAGES = 3.0  # with so many images, a class's alias counts half as much as a name


class Names(NamedTuple):
    """Decides in two steps: between the classes with images and each of the others, and then among the former.

    The first step is mostly the names', or the classes with images would draw all answers to themselves.

    Attributes:
        texts: [texts, size]. A unit feature's product with them is the stock model's zero-shot logits.
        owners: The class of each text. A class has one from each task that taught it, and scores by its best.
        aliases: [classes with images, size]. The mixture of names by which the base would call each class's images.
            Through it a class whose own name misleads can still win its images.
        weight: Of the names against the images, in the second step.
    """

    gaussians: Gaussians
    texts: Tensor
    owners: Tensor
    taught_ids: Tensor  # the classes that have images
    aliases: Tensor
    weight: float

    @classmethod
    def of(cls, texts: Tensor, owners: Tensor, gaussians: Gaussians) -> Self:
        taught_ids = gaussians.counts.nonzero().flatten()
        mean_logits = F.normalize(gaussians.class_means()[taught_ids]) @ texts.T
        called = (mean_logits - owners.bincount()[owners].log()).softmax(dim=1)  # repeating a text gains nothing
        # Names count for more where they fit the images that were taught, and for less as the images grow.
        fit = (called * (owners == taught_ids.unsqueeze(1))).sum(dim=1).mean()
        weight = NAME_WEIGHT * fit**2 * gaussians.counts[taught_ids].rsqrt().mean()
        aliases = called @ texts
        is_nameless = ~torch.isin(taught_ids, owners)  # a class of examples alone has no text, so its alias serves
        texts = torch.cat([texts, aliases[is_nameless]])
        owners = torch.cat([owners, taught_ids[is_nameless]])
        return cls(gaussians, texts, owners, taught_ids, aliases, float(weight))

    def logits(self, features: Tensor, by_images: Tensor) -> Tensor:
        """[images, classes], from the Gaussian classifier's logits `by_images`."""
        features = F.normalize(features)
        by_names = best_by_owner(features @ self.texts.T, self.owners, by_images.shape[1])
        ids = self.taught_ids
        if len(ids) == 0:
            return by_names.log_softmax(dim=1)
        counts = self.gaussians.counts[ids]
        by_aliases = features @ self.aliases.T + (counts / (counts + ALIAS_IMAGES)).log()
        any_taught = torch.cat([by_names[:, ids], by_aliases], dim=1).logsumexp(dim=1, keepdim=True)
        any_taught = any_taught + self.gaussians.familiarity(features)
        among_taught = (self.weight * by_names[:, ids] + by_images[:, ids]) / max(1, self.weight)
        return by_names.index_copy(1, ids, any_taught + among_taught.log_softmax(dim=1)).log_softmax(dim=1)
