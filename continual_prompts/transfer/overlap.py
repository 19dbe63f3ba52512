"""What several models share, so that it counts once."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile

import torch

from ..editing.ledger import Entry
from ..state.model_state import DATA_DIGEST, ORIGIN, ModelState
from ..state.task import Task

logger = logging.getLogger(__name__)

Labelled = set[tuple[int, str]]  # each image's hash, and its class


def distinct_entries(states: Sequence[ModelState], entries: Sequence[Sequence[Entry]]) -> list[Entry]:
    """From each model's `entries`, in the models' order. What any of them took out of a shared task stays out."""
    versions: dict[object, list[Entry]] = defaultdict(list)
    origins = {}
    for site, (state, own) in enumerate(zip(states, entries, strict=True)):
        keys = _keys(site, own)
        task_keys = {one.task.index: key for key, one in zip(keys, own, strict=True) if one.task.reaches_methods}
        keeps_examples = not any(_has_older_examples(state, other) for other in states)
        for key, entry in zip(keys, own, strict=True):
            if entry.task.reaches_methods or (entry.task.kind == "examples" and keeps_examples):
                versions[key].append(entry)
                if ORIGIN in entry.tensors:
                    origins[key] = task_keys[int(entry.tensors[ORIGIN])]
    chosen = {key: _most_edited(own) for key, own in versions.items()}
    tasks = dict(zip(chosen, Task.numbered(entry.task for entry in chosen.values()), strict=True))
    for key, origin in origins.items():
        chosen[key] = replace(chosen[key], tensors=chosen[key].tensors | {ORIGIN: torch.tensor(tasks[origin].index)})
    return _with_own_names(_without_repeats(list(chosen.values())))


def _keys(site: int, entries: Sequence[Entry]) -> list[object]:
    """Equal in two models for a task that both learned. A model may have removed a task, and learned it again."""
    digests = [tuple(one.tensors[DATA_DIGEST].tolist()) if one.task.reaches_methods else site for one in entries]
    return [(digest, digests[:place].count(digest)) for place, digest in enumerate(digests)]


def _has_older_examples(state: ModelState, other: ModelState) -> bool:
    """Whether its examples are still those that it had in common with a copy, which has since forgotten images."""
    common = len([*takewhile(lambda pair: pair[0] == pair[1], zip(state.history, other.history, strict=False))])
    own, others = ({change.split()[0] for change in one.history[common:]} for one in (state, other))
    return common > 0 and "forget" in others and own.isdisjoint({"correct", "forget"})


def _images(entry: Entry) -> Labelled:
    names = entry.task.class_names
    return set(zip(entry.known["pixels"].tolist(), (names[row] for row in entry.known["labels"].tolist()), strict=True))


def _most_edited(versions: Sequence[Entry]) -> Entry:
    """Of one task in several models: the version that holds no image which another has lost."""
    least = min(versions, key=lambda entry: (entry.task.kind == "task", len(_images(entry))))
    for other in versions:
        labels = dict(_images(other))
        for image, label in sorted(_images(least) - _images(other)):
            if image in labels:
                raise ValueError(
                    f"The same images are {label!r} in one model and {labels[image]!r} in another. "
                    "Rename one of these classes first, so that both have one name."
                )
            raise ValueError(
                f"The models share the task {least.task.name!r}, and each has since taken other images or classes out "
                "of it. Forget, correct and retire the same ones in all of them first."
            )
    return least


def _without_repeats(entries: list[Entry]) -> list[Entry]:
    """An entry loses each class whose images are all in larger entries."""
    counted: Labelled = set()
    twice = 0
    for place in sorted(range(len(entries)), key=lambda place: -len(entries[place].known["labels"])):
        images = _images(entries[place])
        repeated = {label for _, label in images} - {label for _, label in images - counted}
        entry = entries[place].without(repeated)
        if repeated:
            left = len(entry.known["labels"])
            kind = "removed" if entry.task.kind == "task" and not left else entry.task.kind
            entries[place] = replace(entry, task=replace(entry.task, images=left, kind=kind))
        twice += len(_images(entry) & counted)
        counted |= images
    if twice:
        logger.warning("%d image(s) count twice, since two models learned them among different others.", twice)
    return [entry for entry in entries if entry.task.kind != "examples" or len(entry.known["labels"])]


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
