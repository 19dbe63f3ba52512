"""Results on standard output, and complaints on standard error."""

import csv
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from unicodedata import category

Row = Mapping[str, Any]


def show(form: str, document: Any, rows: Sequence[Row], summary: str = "") -> None:
    """JSON gets the `document`, CSV the `rows`, and a table the `summary` and the `rows`."""
    if form == "json":
        print(json.dumps(document, indent=2))
        return
    if form == "table" and summary:
        print("\n".join(map(_printable, summary.split("\n"))), end="\n\n" if rows else "\n")
    if rows:
        RowStream(form, {name: [row.get(name) for row in rows] for name in rows[0]}).show(rows)


def show_result(form: str, result: Row, summary: str) -> None:
    """For people, the `summary` says it all."""
    show(form, result, [] if form == "table" else [result], summary)


class RowStream:
    """Shows a table or a CSV file a few rows at a time.

    A table cannot wait for its widest cell, so `columns` gives each column's name with the cells that may come.
    """

    def __init__(self, form: str, columns: Mapping[str, Iterable[Any]]) -> None:
        self.form = form
        self.names = list(columns)
        self.widths = [max(len(_for_table(cell)) for cell in (name, *cells)) for name, cells in columns.items()]
        self.has_begun = False

    def show(self, rows: Sequence[Row]) -> None:
        """A row may lack a column's cell."""
        lines = [[row.get(name) for name in self.names] for row in rows]
        if not self.has_begun:
            lines.insert(0, list(self.names))
            self.has_begun = True
        if self.form == "csv":
            csv.writer(sys.stdout, lineterminator="\n").writerows(map(_for_spreadsheet, line) for line in lines)
        else:
            for line in lines:
                print("  ".join(map(str.ljust, map(_for_table, line), self.widths)).rstrip())
        sys.stdout.flush()


def complain(error: object) -> None:
    print(f"error: {_printable(' '.join(str(error).split()))}", file=sys.stderr)


def _for_table(cell: Any) -> str:
    return "-" if cell is None else f"{cell:.1%}" if isinstance(cell, float) else _printable(str(cell))


def _for_spreadsheet(cell: Any) -> Any:
    if not isinstance(cell, str):
        return round(cell, 6) if isinstance(cell, float) else cell
    # A spreadsheet runs a cell that starts like a formula, and in many countries it starts cells at semicolons too.
    parts = _printable(cell).split(";")
    return ";".join(f"'{part}" if part.lstrip(" \"'").startswith(("=", "+", "-", "@")) else part for part in parts)


def _printable(text: str) -> str:
    """`text` with its control characters, and a file name's bytes that are not UTF-8, spelled out."""
    if text.isprintable():
        return text
    return "".join(ascii(letter)[1:-1] if category(letter) in ("Cc", "Cs") else letter for letter in text)
