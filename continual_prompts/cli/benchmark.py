"""`continual-prompts benchmark`."""

from argparse import Namespace
from pathlib import Path

from ..benchmark.runner import run_benchmark
from ..reports.tables import data_label, means_of, tables_of
from ..training.accelerators import default_accelerator
from .output import show

_OVERRIDES = ("data", "base", "image_size", "epochs", "seeds", "skip_unreadable")


def benchmark(options: Namespace) -> None:
    folder = Path(options.output or f"results/{Path(options.recipe).stem}")
    accelerator = default_accelerator()
    overrides = {name: getattr(options, name) for name in _OVERRIDES}
    results = run_benchmark(options.recipe, folder, accelerator=accelerator, **overrides)
    if accelerator.is_main_process and options.format == "table":
        subject = f"{results.recipe['title']}, on {data_label(results.methods)}"
        show("table", None, [], f"{subject}. The report is {folder / 'report.html'}.")
        for heading, rows in tables_of(results.methods).items():
            show("table", None, rows, f"\n{heading}")
    elif accelerator.is_main_process:
        show(options.format, results.to_dict(), means_of(results.methods))
    accelerator.end_training()
