"""From a benchmark's file to its results and its report."""

import json
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from .. import __version__
from ..backbones.loading import load_base
from ..data.toml import read_toml
from ..reports.pages import write_benchmark_page
from ..reports.results import BenchmarkResults, MethodResult, RunResult
from ..storage.files import write_atomically
from ..storage.folder import exclusive
from ..training.accelerators import default_accelerator
from .config import BenchmarkConfig, Entry
from .measures import costs_of, measures_of
from .run import Run
from .scenario import Scenario
from .splits import load_splits

_Source = str | os.PathLike[str]
_MARKER = ".benchmark"  # in a folder of results, whose files may be replaced
_PACKAGES = ("torch", "transformers", "accelerate", "peft", "datasets", "numpy", "pillow")


def run_benchmark(
    file: _Source,
    output: _Source,
    *,
    data: _Source | Sequence[_Source] | None = None,
    base: _Source | None = None,
    image_size: int | None = None,
    epochs: int | None = None,
    seeds: Sequence[int] | None = None,
    skip_unreadable: bool = False,
    accelerator: Accelerator | None = None,
) -> BenchmarkResults:
    """Run the methods of a benchmark's file, and write the results and the report, as the `benchmark` command does.

    Call it again, and finished runs are reused while an interrupted one goes on. Under `accelerate launch`, every
    process calls it and gets the results.

    Args:
        file: The TOML file that names the data, the methods and the seeds.
        output: For results.json, report.html, the pictures and the models: a new or empty folder, or one of results.
        data: A Hub name or a folder in place of the file's. Or a list, with one for each of its data sets.
        base: In place of the file's, for every method.
        image_size: Likewise.
        epochs: Likewise.
        seeds: Likewise.
        skip_unreadable: Leave out unreadable images with a warning, in place of raising an error.
        accelerator: By default, one that uses the best device.

    Returns:
        What results.json holds.

    Raises:
        FileExistsError: `output` holds other files.
        ValueError: The file has a mistake, or a method does not suit its base or the data. Nothing has been learned.

    Example:
        ```python
        results = run_benchmark("birds.toml", "results/birds", seeds=[0], epochs=5)
        print({method.name: method.summary["final accuracy"] for method in results.methods})
        ```
    """
    config = BenchmarkConfig.from_dict(read_toml(Path(file)))
    config = config.with_data([data] if isinstance(data, str | os.PathLike) else data, skip_unreadable)
    config = config.with_settings(base=base, image_size=image_size, epochs=epochs, seeds=seeds)
    entries = config.entries()  # a mistake here leaves no folder behind
    folder = Path(output).expanduser()
    if any(not path.name.startswith(".") for path in folder.glob("*")) and not (folder / _MARKER).exists():
        raise FileExistsError(f"{folder} holds something else. Give a new or empty folder as the output.")
    accelerator = accelerator or default_accelerator()
    with exclusive(folder) if accelerator.is_main_process else nullcontext():
        if accelerator.is_main_process:
            (folder / _MARKER).touch()
        methods = _run_methods(config, entries, folder, accelerator)
        results = BenchmarkResults(recipe=config.to_dict(), environment=_environment(accelerator), methods=methods)
        if accelerator.is_main_process:
            write_atomically(folder / "results.json", json.dumps(results.to_dict(), indent=1).encode())
            write_benchmark_page(results, folder)
    return broadcast_object_list([results])[0]


def _run_methods(
    config: BenchmarkConfig, entries: Sequence[Entry], folder: Path, accelerator: Accelerator
) -> list[MethodResult]:
    """Every process takes part, and only the main one gets the runs."""
    bases = {name: load_base(name).to(accelerator.device) for name in dict.fromkeys(entry.base for entry in entries)}
    splits = [(data, *load_splits(data)) for data in config.data]
    seeds = {seed for entry in entries for seed in entry.seeds}
    by_data = {seed: [Scenario.of(*one, seed, qualified=len(splits) > 1) for one in splits] for seed in seeds}
    whole = {seed: reduce(Scenario.followed_by, by_data[seed]) for seed in seeds}
    for entry in entries:
        Run(entry, entry.seeds[0], whole[entry.seeds[0]], bases[entry.base], folder).check()

    def run_seed(entry: Entry, seed: int) -> RunResult | None:
        if accelerator.is_main_process:
            print(f"{entry.name!r}, seed {seed}", file=sys.stderr)
        scenarios = [whole[seed]] if entry.joint else [whole[seed], *by_data[seed][1:]]  # and a second data set alone
        runs = [Run(entry, seed, scenario, bases[entry.base], folder) for scenario in scenarios]
        record, *second = [run.complete(accelerator, batch_voting=config.batch_voting) for run in runs]
        alone = second[0] if second else None
        if record is None:
            return None
        return RunResult(
            **dict(record),
            seed=seed,
            test_images=whole[seed].count_test_images(),
            second_data_alone=alone,
            measures=measures_of(record, alone, batch_voting=config.batch_voting),
            costs=costs_of(record),
        )

    methods = []
    for entry in entries:
        runs = [run for seed in entry.seeds if (run := run_seed(entry, seed))]
        row = {"name": entry.name, "method": entry.method, "classifier": entry.config.classifier}
        methods.append(MethodResult(**row, joint=entry.joint, runs=runs))
    return methods


def _environment(accelerator: Accelerator) -> dict[str, Any]:
    device_type = accelerator.device.type
    device = torch.cuda.get_device_name() if device_type == "cuda" else f"{device_type} ({platform.machine()})"
    versions = {package: version(package) for package in _PACKAGES}
    return {
        "continual-prompts": __version__,
        "python": platform.python_version(),
        **versions,
        "device": device,
        "threads": torch.get_num_threads(),
        "processes": accelerator.num_processes,
    }
