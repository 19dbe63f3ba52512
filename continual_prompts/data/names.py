"""A class is its name, so names that only look different must not become different classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

MAX_NAME_LENGTH = 255
RETIRED = ""  # stands in a task's classes for one that was retired
# Fillers, the blank Braille pattern and variation selectors, which Unicode counts as neither space nor format.
_BLANKS = re.compile(r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_UNLABELLED = re.compile(
    r"(un|no|not|notyet|without|to|tobe|needs?)(label(s|l?ed|l?ing)?|annotat(e|ed|ions?)|sort(ed|ing)?|classif(y|ied)"
    r"|categori[sz]ed?|tagged|review(ed)?|assigned|class)(yet|images|photos|pictures|data)?\d*|todo|(to)?pred(ict(ions?)?)?|inference"
)


class NoLabelsError(ValueError):
    """The data has images, and no label for any of them."""


def means_unlabelled(name: str) -> bool:
    return _UNLABELLED.fullmatch(re.sub(r"[\W_]", "", name).casefold()) is not None


def tidy(text: str) -> str:
    """`text` without the differences that nobody can see: Unicode form, and the kind and amount of space."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def clean_name(name: str) -> str:
    """`name` made tidy, if it can be a name."""
    cleaned = tidy(name)
    if not 0 < len(cleaned) <= MAX_NAME_LENGTH:
        raise ValueError(f"A name has 1 to {MAX_NAME_LENGTH} characters, unlike {name!r:.60}.")
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in cleaned):
        raise ValueError(f"The name {name!r} holds a control character, or bytes that are not UTF-8.")
    if not _letters(cleaned):
        raise ValueError(f"The name {name!a:.60} has only invisible characters. Give one that can be read.")
    return cleaned


def refuse_lookalikes(names: Iterable[str], known: Collection[str] = ()) -> None:
    """Names that hardly differ may be one class or two: the user must say. Two that are `known` stay as they are."""
    new = list(dict.fromkeys(name for name in names if name not in known))
    if pair := _first_alike(new, [*known, *new], _letters):
        first, second = (ascii(name) if _BLANKS.search(name) else repr(name) for name in pair)
        raise ValueError(
            f"The class names {first} and {second} differ only in case, spaces, form or a final stop. "
            "Spell them alike if they are one class, or further apart if they are two."
        )


def refuse_respellings(new_names: Iterable[str], names: Iterable[str]) -> None:
    """Where classes are added by name, the folder `barn_owl` must not become a rival of "barn owl"."""
    if pair := _first_alike(sorted(new_names), sorted(names), lambda name: re.sub(r"[_-]", "", _letters(name))):
        raise ValueError(
            f"The class names {pair[1]!r} and {pair[0]!r} read the same. Spell them alike, or rename the first."
        )


def _first_alike(names: Iterable[str], others: Iterable[str], key: Callable[[str], str]) -> tuple[str, str] | None:
    """The first of `names` that has the same `key` as a different one of `others`, and that one."""
    spellings = defaultdict(list)
    for other in others:
        spellings[key(other)].append(other)
    return next(((name, other) for name in names for other in spellings[key(name)] if other != name), None)


def _letters(name: str) -> str:
    folded = _BLANKS.sub("", unicodedata.normalize("NFKC", name).casefold())
    letters = "".join(letter for letter in folded if letter != " " and unicodedata.category(letter) != "Cf")
    return re.sub(r"^(\d+)\.0$", r"\1", letters.rstrip(".,;") or letters)  # as pandas writes whole numbers


def distinct_classes(names: Iterable[str]) -> list[str]:
    """Each class once, where it first occurs."""
    return [name for name in dict.fromkeys(names) if name != RETIRED]


def in_natural_order(names: Iterable[str]) -> list[str]:
    """The distinct names: numbers by value, then the rest by spelling."""
    return sorted(set(names), key=lambda name: (0, int(name), name) if name.isdecimal() else (1, 0, name))
