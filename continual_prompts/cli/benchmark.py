"""`continual-prompts benchmark`."""

import json
from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..benchmark.config import BenchmarkConfig
from ..benchmark.runner import run_benchmark
from ..data.toml import read_toml
from ..reports.document import document_of
from ..reports.labels import data_label
from ..reports.results import Results
from ..reports.tables import means_of, tables_of
from ..storage.files import write_atomically
from ..storage.folder import exclusive
from ..training.trainer import default_accelerator
from ..utils.extras import require_extra
from .output import show

_MARKER = ".benchmark"  # in a folder of results, whose files may be replaced


def benchmark(options: Namespace) -> None:
    require_extra("benchmark", "matplotlib", "The report's pictures")
    from ..reports.benchmark_page import report_files

    recipe = _read_recipe(options)
    folder = Path(options.output or f"results/{Path(options.recipe).stem}").expanduser()
    holds_results = (folder / _MARKER).exists()
    holds_files = any(not path.name.startswith(".") for path in folder.glob("*"))
    if holds_files and not holds_results:
        raise FileExistsError(f"{folder} holds something else. Results need a new or empty folder: see --output.")
    accelerator = default_accelerator()
    lock = exclusive(folder) if accelerator.is_main_process else nullcontext()
    with lock:
        if accelerator.is_main_process:
            (folder / _MARKER).touch()
        results = run_benchmark(recipe, folder, accelerator)
        if accelerator.is_main_process:
            text = json.dumps(document_of(results), indent=1)
            write_atomically(folder / "results.json", text.encode())
            for name, content in report_files(results).items():
                write_atomically(folder / name, content)
            summary = f"{recipe.title}, on {data_label(results.methods)}. The report is {folder / 'report.html'}."
            _show(options.format, results, summary)
    accelerator.end_training()


def _show(form: str, results: Results, summary: str) -> None:
    document = document_of(results)
    if form != "table":
        show(form, document, means_of(results))
        return
    show(form, document, [], summary)
    for heading, rows in tables_of(results).items():
        show(form, document, rows, f"\n{heading}")


def _read_recipe(options: Namespace) -> BenchmarkConfig:
    """The file's recipe, overridden by the flags."""
    recipe = BenchmarkConfig.from_dict(read_toml(options.recipe))
    if options.data:
        if len(options.data) != len(recipe.data):
            raise ValueError(f"The recipe has {len(recipe.data)} data set(s), so give --data as often.")
        recipe.data = tuple(replace(data, source=new) for data, new in zip(recipe.data, options.data, strict=True))
    if options.skip_unreadable:
        recipe.data = tuple(replace(data, skip_unreadable=True) for data in recipe.data)
    flags: dict[str, Any] = {"base": options.base, "image_size": options.image_size, "epochs": options.epochs}
    flags = {name: value for name, value in flags.items() if value is not None}
    replaced = set(flags)
    if "epochs" in flags:
        replaced.add("steps")
    if options.seeds:
        replaced.add("seeds")

    def without_replaced(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name not in replaced}

    settings = without_replaced(recipe.settings) | flags
    methods = tuple(map(without_replaced, recipe.methods))
    recipe = replace(recipe, settings=settings, methods=methods, seeds=options.seeds or recipe.seeds)
    recipe.entries()  # a mistake here leaves no folder behind
    return recipe
