"""The results as one HTML page, which needs no other file and runs no script."""

import base64
import json
from collections.abc import Iterable
from html import escape

from .labels import BATCH_VOTING, by_base, data_label, has_several_seeds
from .page import page
from .plots import Picture, pictures
from .results import Results
from .tables import Row, tables_of

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1140px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.8em 0 .4em; font-size: 20px }
div, pre { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .4em .6em; border-bottom: 1px solid #d5dae1; text-align: right }
th { vertical-align: bottom; line-height: 1.25; border-color: #1c2430 }
td { white-space: nowrap }
tr:nth-child(even) { background: #f5f7fa }
tr > :nth-child(-n+2) { text-align: left }
td:first-child { white-space: normal; min-width: 17em }
img { max-width: 100% }
p, dl { color: #4a5565 }
dl { display: grid; grid-template-columns: auto 1fr; gap: 0 1em; font-size: 13px }
dd { margin: 0 }
"""
_MEANINGS = {
    "final accuracy": "On all test images of the taught classes, after the last task.",
    "per-class mean": "The same with every class counting equally.",
    "mean accuracy": "The mean of the accuracies after each task.",
    "forgetting": "How far each earlier task ends below its best, on average.",
    "right task": "How often the model picked the image's own task: by its prompt, or else by its answer's class.",
    "unknown AUROC": "Halfway: how well score and distance tell the taught classes from those to come.",
    BATCH_VOTING: "Each batch holds one task and shares one prompt. No deployed model could do that.",
    "calibration error": "The expected gap between the top score and the accuracy.",
    "forward transfer": "The second data set's accuracy, less that of a model that learned it alone.",
    "backward transfer": "The first data set's accuracy at the end, less that before the second began.",
    "epochs": "The mean over tasks. A task without training steps counts as one.",
    "learning (F)": "Time per image and epoch. F is one plain forward of the base model, at the same precision.",
    "prediction (F)": "Time per image, after the last task.",
    "bytes per task": "The mean size of a task's file.",
    "shared bytes": "The size of the file that all tasks share, which predicting also needs.",
}


def report_files(results: Results) -> dict[str, bytes]:
    """The page, and each of its pictures once more as a file."""
    drawn = list(pictures(results.methods))
    files = {"report.html": _page(results, drawn)}
    for picture in drawn:
        files[f"pictures/{picture.name}.svg"] = picture.svg
    return files


def _page(results: Results, drawn: list[Picture]) -> bytes:
    tables = "".join(_table(heading, rows) for heading, rows in tables_of(results).items())
    sections = "".join(_section(picture) for picture in drawn)
    settings = json.dumps({"recipe": results.recipe, "environment": results.environment}, indent=2)
    body = f"""<p>{escape(_subject(results))}</p>
{tables}
{sections}
<h2>Settings</h2>
<details><summary>The recipe and the versions</summary><pre>{escape(settings)}</pre></details>
"""
    return page(results.recipe["title"], _STYLE, body)


def _subject(results: Results) -> str:
    bases = " and ".join(by_base(results.methods))
    subject = f"Data: {data_label(results.methods)}. Base model: {bases}."
    if has_several_seeds(results.methods):
        return f"{subject} A figure after ± is the standard deviation over seeds."
    return f"{subject} Each figure comes from one seed."


def _table(heading: str, rows: list[Row]) -> str:
    body = "".join(f"<tr>{_cells('td', row.values())}</tr>\n" for row in rows)
    meanings = "".join(f"<dt>{name}</dt><dd>{text}</dd>" for name, text in _MEANINGS.items() if name in rows[0])
    table = f"<table><tr>{_cells('th', rows[0])}</tr>\n{body}</table>"
    return f"<h2>{escape(heading)}</h2>\n<div>{table}</div>\n<dl>{meanings}</dl>\n"


def _cells(tag: str, values: Iterable[object]) -> str:
    texts = ["-" if value is None else str(value) for value in values]
    return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)


def _section(picture: Picture) -> str:
    encoded = base64.b64encode(picture.svg).decode()
    source = f"data:image/svg+xml;base64,{encoded}"
    return f'<h2>{picture.title}</h2>\n<p>{picture.caption}</p>\n<img alt="{picture.title}" src="{source}">\n'
