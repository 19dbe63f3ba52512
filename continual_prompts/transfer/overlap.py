"""What several models share, so that it counts once, and what one of them took out of it, so that it stays out."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch

from ..editing.ledger import Entry
from ..state.model_state import DATA_DIGEST, ORIGIN, ModelState
from ..state.task import Task, classes_of

logger = logging.getLogger(__name__)

Image = tuple[int, str]  # its hash, and its class
Source = bytes | int | None  # what brought an image: a task's digest, or a correction. Format 2 noted no correction.


class _Place(NamedTuple):
    """It is the same in two models for a task that both learned."""

    digest: bytes
    repeat: int  # a model may have removed a task, and learned it again


def distinct_entries(states: Sequence[ModelState], entries: Sequence[Sequence[Entry]]) -> list[Entry]:
    """From each model's `entries`, in the models' order."""
    _refuse_two_names([entry for own in entries for entry in own])
    joined = _joined(entries)
    taught = set(classes_of(entry.task for entry in joined if entry.task.kind == "task"))
    distinct = _without_repeats(joined, _taken_out(states, entries, taught))
    labels = Counter(image for image, _ in {image for entry in distinct for image in _images(entry)})
    if disputed := sum(own > 1 for own in labels.values()):
        logger.warning("%d image(s) have different labels in these models, and count under each.", disputed)
    return _with_own_names(distinct)


def _images(entry: Entry) -> list[Image]:
    names = entry.task.class_names
    return list(
        zip(entry.known["pixels"].tolist(), (names[row] for row in entry.known["labels"].tolist()), strict=True)
    )


def _digest(entry: Entry) -> bytes:
    return entry.tensors[DATA_DIGEST].numpy().tobytes() if entry.task.kind != "examples" else b""


def _sourced(entries: Sequence[Entry]) -> Iterator[tuple[Source, Image]]:
    for entry in entries:
        images = _images(entry)
        corrections = entry.known.get("corrections")
        sources = len(images) * [_digest(entry) or None] if corrections is None else corrections.tolist()
        yield from zip(sources, images, strict=True)


def _refuse_two_names(entries: Sequence[Entry]) -> None:
    """Relabelling gives an image a new source, so another label from the same source is a renamed class."""
    labels: dict[tuple[Source, int], set[str]] = {}
    for entry in entries:
        own = defaultdict(set)  # a task may have had one picture under two labels
        for source, (image, label) in _sourced([entry]):
            own[source, image].add(label)
        for key, names in own.items():
            if key[0] and labels.setdefault(key, names).isdisjoint(names):
                raise ValueError(
                    f"The same images are {min(labels[key])!r} in one model and {min(names)!r} in another. "
                    "Rename one of these classes first, so that both have one name."
                )


def _joined(entries: Sequence[Sequence[Entry]]) -> list[Entry]:
    """All of them, with each shared task in its most edited version."""
    chosen: dict[_Place, Entry] = {}
    origins = {}
    repeats: Counter[bytes] = Counter()
    for own in entries:
        repeats = Counter({b"": repeats[b""]})  # examples have no digest, and each entry of them a place of its own
        tasks = {}
        for entry in own:
            place = _Place(_digest(entry), repeats[_digest(entry)])
            repeats[place.digest] += 1
            versions = [chosen.get(place, entry), entry]
            chosen[place] = min(versions, key=lambda one: (one.task.kind == "task", len(one.known["labels"])))
            if entry.task.reaches_methods:
                tasks[entry.task.index] = place
            elif entry.origin is not None:
                origins[place] = tasks[entry.origin]
    numbered = dict(zip(chosen, Task.numbered(entry.task for entry in chosen.values()), strict=True))
    for place, origin in origins.items():
        tensors = chosen[place].tensors | {ORIGIN: torch.tensor(numbered[origin].index)}
        chosen[place] = replace(chosen[place], tensors=tensors)
    return list(chosen.values())


def _taken_out(states: Sequence[ModelState], entries: Sequence[Sequence[Entry]], taught: set[str]) -> set[Image]:
    """The images that a model lacks, though it had their source.

    Examples that went with an undone task are not among them, if another model brings that task back.
    """
    everything = [sourced for own in entries for sourced in _sourced(own)]
    taken_out = set()
    for state, own in zip(states, entries, strict=True):
        held = {image for _, image in _sourced(own)}
        digests, corrections = set(map(_digest, own)), set(state.corrections.values())
        returning = taught.difference(state.class_names)
        for source, image in everything:
            if image not in held and (source in digests or (source in corrections and image[1] not in returning)):
                taken_out.add(image)
    return taken_out


def _without_repeats(entries: Sequence[Entry], taken_out: set[Image]) -> list[Entry]:
    """Each image stays in one entry: if possible, one that can keep all of that class's images, and so is exact."""
    groups: dict[tuple[int, str], dict[int, Image]] = defaultdict(dict)  # by the entry's position and the class
    for position, entry in enumerate(entries):
        for row, image in enumerate(_images(entry)):
            groups[position, image[1]][row] = image
    keeps = [torch.ones(len(entry.known["labels"]), dtype=torch.bool) for entry in entries]
    spent = set(taken_out)
    for key in sorted(groups, key=lambda key: (not taken_out.isdisjoint(groups[key].values()), -len(groups[key]))):
        keeps[key[0]][[row for row, image in groups[key].items() if image in spent]] = False
        spent.update(groups[key].values())
    kept = [entry if keep.all() else _reduced(entry, keep) for entry, keep in zip(entries, keeps, strict=True)]
    return [entry for entry in kept if entry.task.kind != "examples" or entry.task.images]


def _reduced(entry: Entry, keep: torch.Tensor) -> Entry:
    reduced = entry.counting_only(keep)
    reduced = reduced.without(set(entry.classes_with_images).difference(reduced.classes_with_images))
    is_gone = entry.task.kind == "task" and not keep.any()
    return replace(
        reduced, task=replace(reduced.task, images=int(keep.sum()), kind="removed" if is_gone else entry.task.kind)
    )


def _with_own_names(entries: Sequence[Entry]) -> list[Entry]:
    """A second "task-1" becomes "task-1 (2)"."""
    taken: set[str] = set()
    named = []
    for entry in entries:
        name = entry.task.name
        if entry.task.kind == "task":
            numbered = (f"{entry.task.name} ({number})" for number in count(2))
            name = next(one for one in numbered if one not in taken) if name in taken else name
            taken.add(name)
        named.append(replace(entry, task=replace(entry.task, name=name)))
    return named
