"""One model from several of one base: their changes are averaged, and each one's Gaussians follow by a map."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backbones.lora import joined_lora, mean_lora
from ..classifiers.gaussian import Term, in_newest_features
from ..classifiers.moments import Drift, Moments
from ..classifiers.whitening import whitening_of
from ..data.images.preprocessing import Preprocessing
from ..data.loading import heap_for
from ..data.names import refuse_lookalikes
from ..data.passes import TaskImages
from ..editing.ledger import Entry, entries_of, require_editable
from ..learning.active_task import encoded
from ..learning.suspects import FAMILIAR_ACCURACY, FEW_CLASSES, STRANGE_CLASSES, STRANGE_RANK
from ..methods.base import Look, Method, showing
from ..methods.registry import method_for
from ..state.model_state import ADAPTED, CARRIED, DATA_DIGEST, FinishedTask, ModelState
from ..state.task import ids_of
from ..storage.tensor_files import serialise
from ..utils.processes import Processes
from ..utils.tensors import Tensors, outside_group
from .assembly import assembled, completed
from .moving import KEPT_SETTINGS
from .overlap import distinct_entries

LEAST_IMAGES = 32  # to fit a map


class Site(NamedTuple):
    """One of the models."""

    method: Method[Any]
    preprocessing: Preprocessing

    @property
    def query_task(self) -> int | None:
        assert self.method.state.classifier is not None
        return self.method.state.classifier.query_task

    @property
    def prompt(self) -> Tensors:
        """The tensors of the prompt under which it encodes every image, if any."""
        if self.query_task is None or not self.method.prompts_images:
            return {}
        own = _unadapted(self.method.state.task_tensors[self.query_task])
        return {name: tensor for name, tensor in own.items() if name not in (DATA_DIGEST, CARRIED)}

    @property
    def adapted_images(self) -> int:
        """Its weight: all of its images, or none if it still has the stock features."""
        state = self.method.state
        return sum(task.images for task in state.entries) if state.loras or self.prompt else 0

    def features_digest(self) -> bytes:
        return serialise(joined_lora(self.method.state.loras) | self.prompt)


def combined_state(sites: Sequence[Site], images: Any, *, same_classes: bool) -> ModelState:
    _refuse_misfits(sites)
    states = [site.method.state for site in sites]
    digests = [site.features_digest() for site in sites]
    kinds = dict(zip(digests, sites, strict=True))  # one site for each kind of features
    adapted = sorted((site for site in kinds.values() if site.adapted_images), key=lambda site: -site.adapted_images)
    prompt, adaptation = _mean_change(adapted)
    method = sites[0].method
    unmoved = [[None] * len(method.looks)]
    drifts = _maps(list(kinds.values()), prompt | adaptation, images) if len(kinds) > 1 else unmoved
    drift_of = dict(zip(kinds, drifts, strict=True))
    entries = [_carried(state, drift_of[digest], prompt) for state, digest in zip(states, digests, strict=True)]
    if not same_classes:
        _refuse_two_meanings(states, entries, method.feature_parts)
    state = assembled(method, distinct_entries(states, entries), adaptation)
    state = replace(state, training=[*adapted, sites[0]][0].method.state.training)  # where the next prompt starts
    return completed(state, states, states, "combine")


def _refuse_misfits(sites: Sequence[Site]) -> None:
    def described(site: Site) -> dict[str, Any]:
        config = site.method.config
        settings = {name: value for name, value in config.to_dict().items() if name not in config.adjustable}
        first = {"method": method_for(config).name, "classifier": config.classifier}
        return first | settings | {f"preprocessing.{name}": one for name, one in site.preprocessing.to_dict().items()}

    first = sites[0].method
    for number, site in enumerate(sites, 1):
        state = site.method.state
        if state.is_inference_only:
            raise ValueError(f"Model {number} was saved or loaded only to predict. Combine the whole one.")
        if not state.class_names:
            raise ValueError(f"Model {number} knows no classes yet, so it has nothing to add.")
        bases = first.backbone.identity, site.method.backbone.identity
        if not bases[0].fingerprint.matches(bases[1].fingerprint):
            names = " and ".join(base.name or f"an unnamed {base.architecture}" for base in bases)
            raise ValueError(f"Models 1 and {number} have bases with other weights: {names}. Move one to the other's.")
        wanted, found = described(sites[0]), described(site)
        if name := next((name for name in wanted if wanted[name] != found.get(name)), None):
            can_move = name not in KEPT_SETTINGS and state.classifier and first.state.classifier
            advice = "Move both to one base and size first." if can_move else "That cannot be changed."
            raise ValueError(
                f"Models 1 and {number} differ in their {name}: {wanted[name]!r} and {found.get(name)!r}. {advice}"
            )
        refuse_lookalikes(
            state.class_names, known={name for one in sites[: number - 1] for name in one.method.class_names}
        )
    require_editable(first, "be combined", "Moving a model gives it that one." if first.state.classifier else "")
    if not first.is_combinable or (first.prompts_images and not first.config.adapt_every_task):
        raise ValueError(
            f"Models of the method {method_for(first.config).name} with these settings cannot be combined, since each "
            "task has prompts of its own. Move each of them first, which gives it the method lora."
        )


def _mean_change(sites: Sequence[Site]) -> tuple[Tensors, Tensors]:
    """The prompt, and the rest. Each site weighs by its images, so a change that all share is kept whole, and once."""
    if not sites:
        return {}, {}
    weights = torch.tensor([site.adapted_images for site in sites], dtype=torch.float64)
    shares = (weights / weights.sum()).tolist()
    lora = mean_lora([joined_lora(site.method.state.loras) for site in sites], shares)
    prompt = sites[0].prompt  # whose gates serve
    for name in [name for name, tensor in prompt.items() if tensor.is_floating_point()]:
        prompt[name] = torch.stack([site.prompt[name] for site in sites], dim=-1) @ torch.tensor(shares)
    marks = {ADAPTED: torch.tensor(True)} if sites[0].method.config.adapt_every_task else {}
    return prompt, lora | marks


def _maps(sites: Sequence[Site], change: Tensors, images: Any) -> Sequence[Sequence[Drift | None]]:
    """From each site's features to those that `change` makes, for each look."""
    if images is None:
        raise ValueError(
            "These models have adapted their features differently. To map them onto each other, give a few hundred "
            "unlabelled images from all of their sites, as images (--images)."
        )
    method, preprocessing = sites[0]
    heap = heap_for(preprocessing, images)
    if (distinct := len(set(heap.checksums))) < LEAST_IMAGES:
        raise ValueError(f"Combining these models takes at least {LEAST_IMAGES} different images, not {distinct}.")

    def features(method: Method[Any], task: int | None, look: Look) -> Tensor:
        data = TaskImages(heap, torch.empty(0), preprocessing, method.backbone.device, Processes())
        return encoded(method, data, task, look)

    first = method.state.finished[0]
    changed = showing(method, ModelState((FinishedTask(first.task, change, first.known_images),)))
    after = {look: features(changed, 0, look) for look in method.looks}
    return [
        [Drift.fit(features(site.method, site.query_task, look), after[look], method.parts_of(look)) for look in after]
        for site in sites
    ]


def _carried(state: ModelState, drifts: Sequence[Drift | None], prompt: Tensors) -> list[Entry]:
    """The model's entries in the features that each look's drift leads to, and without their own changes to those."""
    entries = [entry for entry in entries_of(state) if entry.terms]
    by_look = [in_newest_features([one.terms[look] for one in entries], drift) for look, drift in enumerate(drifts)]
    carried = []
    for entry, *moved in zip(entries, *by_look, strict=True):
        tensors = _unadapted(entry.tensors) | (prompt if entry.task.reaches_methods else {})
        terms = [Term.of(moments, class_ids) for moments, class_ids in moved]
        if terms[0].moments.get() is not entry.terms[0].moments.get():
            tensors[CARRIED] = torch.tensor(True)
        carried.append(replace(entry, tensors=tensors, terms=terms))
    return carried


def _unadapted(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in outside_group("lora", tensors).items() if name != ADAPTED}


def _refuse_two_meanings(
    states: Sequence[ModelState], entries: Sequence[Sequence[Entry]], parts: Sequence[int]
) -> None:
    """As in learning: refuse if many namesakes look strange to each other, or any does while the others agree.

    Namesakes are strange if other classes lie nearer, and they are further apart than their few images explain.
    Among few classes, or for a mere number, it is enough that they are about as far apart as two classes.
    """
    moments = [Moments.sum(in_newest_features([entry.terms[0] for entry in own])) for own in entries]
    whitening, spread, _ = whitening_of(moments, tuple(parts))
    means = [own.means @ whitening for own in moments]
    for one, other in combinations(range(len(states)), 2):
        places = ids_of(states[one].class_names, states[other].class_names)
        rows = (places >= 0).nonzero().flatten()
        if not len(rows):
            continue
        columns = places[rows]
        shared = [states[one].class_names[row] for row in rows.tolist()]
        distances = torch.cdist(means[one], means[other]).square()
        gaps = distances[rows, columns]
        ranks = torch.maximum(_rank(distances[rows], gaps), _rank(distances.T[columns], gaps))
        noise = spread * (1 / moments[one].counts[rows] + 1 / moments[other].counts[columns])
        usual = torch.cat([torch.pdist(means[site]) for site in (one, other)]).square().nanmedian().nan_to_num(0)
        is_doubted = torch.tensor([min(distances.shape) <= FEW_CLASSES or name.isdecimal() for name in shared])
        is_strange = ((ranks > STRANGE_RANK) | (is_doubted & (gaps > usual / 2))) & (gaps > 2 * noise)
        stand_out = is_strange.any() and (ranks[~is_strange] == 0).double().mean() >= FAMILIAR_ACCURACY
        if stand_out or is_strange.sum() >= STRANGE_CLASSES * len(rows):
            names = list(map(repr, compress(shared, is_strange)))
            more = f" and {len(names) - 20} more" if len(names) > 20 else ""
            raise ValueError(
                f"The class name(s) {', '.join(names[:20])}{more} seem to have two meanings: the images look different "
                f"in models {one + 1} and {other + 1}. If they are other things, rename them in one model. "
                "If they are the same, use --same-classes or same_classes=True."
            )


def _rank(distances: Tensor, gaps: Tensor) -> Tensor:
    """For each row, the share of the other classes that are nearer than its namesake."""
    return (distances < gaps.unsqueeze(1)).sum(dim=1) / max(1, distances.shape[1] - 1)
