"""Results on standard output, and complaints on standard error."""

import csv
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from unicodedata import category

Row = Mapping[str, Any]


def show(form: str, document: Any, rows: Sequence[Row], summary: str = "") -> None:
    """JSON gets the `document`, CSV the `rows`, and a table the `summary` and the `rows`."""
    if form == "json":
        print(json.dumps(document, indent=2))
    elif form == "csv" and rows:
        cells = [list(rows[0]), *([_for_spreadsheet(cell) for cell in row.values()] for row in rows)]
        csv.writer(sys.stdout, lineterminator="\n").writerows(cells)
    elif form == "table":
        print("\n\n".join(part for part in ("\n".join(map(_printable, summary.split("\n"))), _table(rows)) if part))


def complain(error: object) -> None:
    print(f"error: {_printable(' '.join(str(error).split()))}", file=sys.stderr)


def _table(rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    lines = [list(rows[0]), *([_for_table(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _for_table(cell: Any) -> str:
    return "-" if cell is None else f"{cell:.1%}" if isinstance(cell, float) else _printable(str(cell))


def _for_spreadsheet(cell: Any) -> Any:
    if not isinstance(cell, str):
        return round(cell, 6) if isinstance(cell, float) else cell
    # A spreadsheet runs a cell that starts like a formula, and in many countries it starts cells at semicolons too.
    parts = _printable(cell).split(";")
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(("=", "+", "-", "@")) else part for part in parts)


def _printable(text: str) -> str:
    """`text` with its control characters, and a file name's bytes that are not UTF-8, spelled out."""
    return "".join(ascii(letter)[1:-1] if category(letter) in ("Cc", "Cs") else letter for letter in text)
