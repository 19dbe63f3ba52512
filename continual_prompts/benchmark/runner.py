"""Every run of a recipe."""

import functools
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from .. import __version__
from ..backbones.identity import load_base
from ..reports.summary import costs_of, measures_of, spread_of
from .recipe import BenchmarkConfig
from .run import Run
from .scenario import Scenario
from .splits import load_splits

_PACKAGES = ("torch", "transformers", "accelerate", "peft", "datasets", "numpy", "pillow")


def run_benchmark(recipe: BenchmarkConfig, folder: Path, accelerator: Accelerator) -> dict[str, Any]:
    """The results, which only the main process has in full."""
    entries = recipe.entries()
    crosses = len(recipe.data) == 2
    bases = {name: load_base(name).to(accelerator.device) for name in dict.fromkeys(one.base for one in entries)}
    splits = [load_splits(data) for data in recipe.data]

    @functools.cache
    def scenarios(seed: int) -> list[Scenario]:
        """The whole scenario. Across data sets also the second alone, to measure what the first gave it."""
        pairs = zip(recipe.data, splits, strict=True)
        parts = [Scenario.of(data, *split, seed, qualified=crosses) for data, split in pairs]
        return [parts[0].followed_by(parts[1]), parts[1]] if crosses else parts

    for entry in entries:
        seed = entry.seeds[0]
        Run(entry, seed, scenarios(seed)[0], bases[entry.base], folder).check()
    rows = []
    for entry in entries:
        runs = []
        for seed in entry.seeds:
            if accelerator.is_main_process:
                print(f"{entry.name!r}, seed {seed}", file=sys.stderr)
            whole, *alone = (
                Run(entry, seed, scenario, bases[entry.base], folder).complete(
                    accelerator, batch_voting=recipe.batch_voting
                )
                for scenario in scenarios(seed)[: 1 if entry.joint else None]
            )
            if accelerator.is_main_process:
                run = {"seed": seed, **whole, "second_data_alone": alone[0] if alone else None}
                runs.append(run | {"measures": measures_of(run, recipe.batch_voting), "costs": costs_of(run)})
        about = {"name": entry.name, "method": entry.method, "classifier": entry.config.classifier}
        rows.append({**about, "joint": entry.joint, "summary": spread_of(runs), "runs": runs})
    return {"recipe": recipe.to_dict(), "environment": _environment(accelerator), "methods": rows}


def _environment(accelerator: Accelerator) -> dict[str, Any]:
    on_gpu = accelerator.device.type == "cuda"
    return {
        "continual-prompts": __version__,
        "python": platform.python_version(),
        **{package: version(package) for package in _PACKAGES},
        "device": torch.cuda.get_device_name() if on_gpu else f"{accelerator.device.type} ({platform.machine()})",
        "threads": torch.get_num_threads(),
        "processes": accelerator.num_processes,
    }
