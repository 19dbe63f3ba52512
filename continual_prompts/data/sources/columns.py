"""Which columns of a table hold the images and their labels."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

CLIP_COLUMNS = ("video", "clip")
_USUAL_NAMES = {
    "image": ("image", "img", "file", "filename", "path", "filepath", "imagepath", "imagefile", *CLIP_COLUMNS),
    "label": ("label", "labels", "finelabel", "class", "classname", "category", "target"),
}
# Of contests and labelling tools. They count only where no usual name is there, and the first of them wins.
_RARER_NAMES = {
    "image": (
        *("filepaths", "filenames", "imgpath", "imagefilename", "imagename", "imgname"),
        *("imageurl", "imageid", "imgid", "idcode", "id", "url"),
    ),
    "label": ("choice", "cls"),
}


class Columns(NamedTuple):
    """The user's choice. A column that is left out is found by its name."""

    image: str | None = None
    label: str | None = None

    def matches(self, role: str, header: Sequence[str]) -> list[str]:
        """The names in `header` that are the chosen "image" or "label" column, or else usual for it."""
        chosen = getattr(self, role)
        if chosen is not None:
            return columns_called(chosen, header)
        return [name for name in header if plain(name) in _USUAL_NAMES[role]]

    def candidates(self, role: str, header: Sequence[str], typed: Sequence[str] = ()) -> list[str]:
        """The likeliest columns for `role`. `typed` lists those whose data type already suits it."""
        found = self.matches(role, header)
        if getattr(self, role) is not None:
            return found
        if both := [name for name in found if name in typed]:
            return both
        if typed and (role == "image" or not found):  # a column of decoded images beats one of file names
            return list(typed)
        rarer = (columns_called(name, header) for name in _RARER_NAMES[role])
        return found or next(filter(None, rarer), [])

    def pick(self, role: str, header: Sequence[str], where: str, typed: Sequence[str] = ()) -> str:
        """The one column for `role`."""
        found = self.candidates(role, header, typed)
        if len(found) != 1:
            raise ValueError(
                f"Cannot tell which column of {where} holds the {role}s: it has {list(header)!r:.600}. "
                f"Name one with {role}_column (--{role}-column)."
            )
        return found[0]


def columns_called(wanted: str, header: Sequence[str]) -> list[str]:
    exact = [name for name in header if name == wanted]
    return exact or [name for name in header if plain(name) == plain(wanted)]


@lru_cache(1024)  # a JSON list repeats its columns' names in every row
def plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
