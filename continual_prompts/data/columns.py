"""Which columns of a table hold the images and their labels."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

CLIP_COLUMNS = ("video", "clip")
_NO_LABEL = ("", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!")  # the rest are spreadsheets' errors
_USUAL_NAMES = {
    "image": ("image", "img", "file", "filename", "path", "filepath", "imagepath", "imagefile", *CLIP_COLUMNS),
    "label": ("label", "labels", "finelabel", "class", "classname", "category", "target"),
}


class Columns(NamedTuple):
    """The user's choice. A column that is left out is found by its name."""

    image: str | None = None
    label: str | None = None

    def matches(self, role: str, header: Sequence[str]) -> list[str]:
        """The names in `header` that may be the "image" or the "label" column."""
        chosen = getattr(self, role)
        if chosen in header:
            return [name for name in header if name == chosen]
        wanted = _USUAL_NAMES[role] if chosen is None else (_plain(chosen),)
        return [name for name in header if _plain(name) in wanted]

    def pick(self, role: str, header: Sequence[str], where: str, typed: Sequence[str] = ()) -> str:
        """The one column for `role`. `typed` lists those whose data type already suits it."""
        found = self.matches(role, header)
        if getattr(self, role) is None:
            found = [name for name in found if name in typed] or found
            if role == "image" or not found:  # a column of decoded images beats one of file names
                found = [name for name in found if name in typed] or list(typed) or found
        if len(found) != 1:
            raise ValueError(
                f"Cannot tell which column of {where} holds the {role}s: it has {list(header)!r:.300}. "
                f"Name one with {role}_column (--{role}-column)."
            )
        return found[0]


def label_text(value: Any, where: str) -> str:
    """A label as a class name. Tables that passed through pandas spell whole numbers as 3.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int) or str(value).strip() in _NO_LABEL:
        raise ValueError(f"{where} needs one label, as text or a whole number, and has {value!r:.60}.")
    return str(value)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
