"""The names of splits, wherever they stand: on folders, on files, in a column or in a `DatasetDict`."""

import re
import unicodedata
from collections.abc import Collection, Sequence

TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("test", "validation", "valid", "val")
ALL_ROWS = "all"  # asks for every row, whatever a split column says

Splits = str | Sequence[str]  # one name is the user's own choice; several are preferences, as the defaults are

_SPELLINGS = {"training": "train", "valid": "validation", "val": "validation", "testing": "test"}
_SYNONYMS = {"dev": "validation", "eval": "test", "evaluation": "test"}
_KINDS = {kind: kind for kind in ("train", "validation", "test")} | _SYNONYMS | _SPELLINGS
_SPLIT_NAME = re.compile(rf"({'|'.join(_KINDS)})([ _-]?(set|data|images?|img)|\d{{4}})?", re.IGNORECASE)


def preferences(splits: Splits) -> Sequence[str]:
    return [splits] if isinstance(splits, str) else splits


def usual_spelling(name: str) -> str:
    folded = unicodedata.normalize("NFKC", name).casefold()
    return _SPELLINGS.get(folded, folded)


def split_kind(name: str) -> str | None:
    """Which of train, validation and test a word of `name` means, as in `seg_train` or `ValImages`."""
    kinds = {_KINDS[word] for word in _words(name) if word in _KINDS}
    return kinds.pop() if len(kinds) == 1 else None


def is_split_name(name: str) -> bool:
    """Whether `name` says nothing else, as `train`, `test_images` and `val2017` do."""
    return _SPLIT_NAME.fullmatch(name) is not None


def other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _KINDS)


def matching_splits(splits: Splits, names: Collection[str]) -> list[str]:
    """Those of `names` that the first possible preference means. The same spelling beats a synonym."""
    for wanted in preferences(splits):
        if wanted in names:
            return [wanted]
    for wanted in map(str.casefold, preferences(splits)):
        if same := [name for name in names if name.casefold() == wanted or split_kind(name) == _KINDS.get(wanted, "")]:
            return same
    return []


def choose_split(splits: Splits, names: Collection[str], where: object) -> str:
    found = matching_splits(splits, names)
    if len(found) != 1:
        problem = "There are several splits like" if found else "There is no split"
        raise ValueError(
            f"{problem} {preferences(splits)[0]!r} in {where}, which has {list(names)!r:.300}. "
            "Name one with split (--split), or pass data that holds only the part you mean."
        )
    return found[0]


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.casefold())
