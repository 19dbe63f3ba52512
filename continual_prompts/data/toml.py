"""TOML files that people write by hand."""

import re
import tomllib
from pathlib import Path
from typing import Any

from .sources.lists import read_text


def read_toml(path: str | Path) -> dict[str, Any]:
    text = read_text(Path(path).expanduser())
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError(f"{path} has brackets that are nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.rstrip("\n").split("\n")[: int(place[1]) if place else None][-1]
        spelled_out = line.encode("ascii", "namereplace").decode()  # word processors' spaces and quotes look plain
        raise ValueError(
            f"{path} is not TOML: {error}, in {spelled_out:.200}. Lines look like epochs = 4, "
            "learning_rate = 0.001 or base = 'C:\\models\\vit', with text in straight quotes."
        ) from None
