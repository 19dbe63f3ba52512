"""A class is its name, so names that only look different must not become different classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

MAX_NAME_LENGTH = 255
RETIRED = ""  # stands in a task's classes for one that was retired


def clean_name(name: str) -> str:
    """`name` without the differences that nobody can see: Unicode form, and the kind and amount of space."""
    cleaned = " ".join(unicodedata.normalize("NFC", name).split())
    if not 0 < len(cleaned) <= MAX_NAME_LENGTH:
        raise ValueError(f"A name has 1 to {MAX_NAME_LENGTH} characters, unlike {name!r:.60}.")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in cleaned):
        raise ValueError(f"The name {name!r} holds a control character, or bytes that are not UTF-8.")
    return cleaned


def refuse_lookalikes(names: Iterable[str]) -> None:
    """Names that differ visibly, but only in case or spacing, may be one class or two: the user must say."""
    seen: dict[str, str] = {}
    for name in names:
        letters = unicodedata.normalize("NFKC", name).casefold()
        key = "".join(letter for letter in letters if letter != " " and unicodedata.category(letter) != "Cf")
        key = re.sub(r"^(\d+)\.0$", r"\1", key)  # as pandas writes whole numbers
        if seen.setdefault(key, name) != name:
            raise ValueError(
                f"The class names {seen[key]!r} and {name!r} differ only in case, spaces or form. "
                "Spell them alike if they are one class, or further apart if they are two."
            )


def refuse_respellings(new_names: Iterable[str], names: Iterable[str]) -> None:
    """Where classes are added by name, the folder `barn_owl` must not become a rival of "barn owl"."""

    def letters(name: str) -> str:
        return re.sub(r"[ _-]", "", name.casefold())

    spellings = defaultdict(set)
    for name in names:
        spellings[letters(name)].add(name)
    for name in sorted(new_names):
        if others := spellings[letters(name)] - {name}:
            raise ValueError(
                f"The class names {min(others)!r} and {name!r} read the same. Spell them alike, or rename the first."
            )


def distinct_classes(names: Iterable[str]) -> list[str]:
    """Each class once, where it first occurs."""
    return [name for name in dict.fromkeys(names) if name != RETIRED]


def in_natural_order(names: Iterable[str]) -> list[str]:
    """The distinct names: numbers by value, then the rest by spelling."""
    return sorted(set(names), key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name))
