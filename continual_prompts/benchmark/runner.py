"""Every run of a recipe."""

import platform
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from .. import __version__
from ..backbones.loading import load_base
from ..reports.results import MethodResult, Results, RunRecord, RunResult
from ..reports.summary import costs_of, measures_of
from .config import BenchmarkConfig, Entry
from .run import Run
from .scenario import Scenario
from .splits import load_splits

_PACKAGES = ("torch", "transformers", "accelerate", "peft", "datasets", "numpy", "pillow")


def run_benchmark(recipe: BenchmarkConfig, folder: Path, accelerator: Accelerator) -> Results:
    """The results, whose runs only the main process has."""
    entries = recipe.entries()
    base_names = dict.fromkeys(entry.base for entry in entries)
    bases = {name: load_base(name).to(accelerator.device) for name in base_names}
    runner = _Runner(recipe, bases, folder, accelerator)
    for entry in entries:
        runner.check(entry)
    methods = [runner.run_method(entry) for entry in entries]
    return Results(recipe=recipe.to_dict(), environment=_environment(accelerator), methods=methods)


@dataclass(frozen=True)
class _Scenarios:
    whole: Scenario
    second_data_alone: Scenario | None = None  # across data sets, to measure what the first gave the second


class _Runner:
    def __init__(
        self, recipe: BenchmarkConfig, bases: dict[str, nn.Module], folder: Path, accelerator: Accelerator
    ) -> None:
        self.recipe = recipe
        self.bases = bases
        self.folder = folder
        self.accelerator = accelerator
        self.splits = [load_splits(data) for data in recipe.data]
        self.scenarios_by_seed: dict[int, _Scenarios] = {}

    def check(self, entry: Entry) -> None:
        seed = entry.seeds[0]
        scenario = self._scenarios(seed).whole
        Run(entry, seed, scenario, self.bases[entry.base], self.folder).check()

    def run_method(self, entry: Entry) -> MethodResult:
        runs = [self._run_seed(entry, seed) for seed in entry.seeds]
        return MethodResult(
            name=entry.name,
            method=entry.method,
            classifier=entry.config.classifier,
            joint=entry.joint,
            runs=[run for run in runs if run is not None],
        )

    def _run_seed(self, entry: Entry, seed: int) -> RunResult | None:
        """Every process takes part, and only the main one gets the result."""
        if self.accelerator.is_main_process:
            print(f"{entry.name!r}, seed {seed}", file=sys.stderr)
        scenarios = self._scenarios(seed)
        record = self._complete(entry, seed, scenarios.whole)
        alone = None
        if scenarios.second_data_alone is not None and not entry.joint:
            alone = self._complete(entry, seed, scenarios.second_data_alone)
        if record is None:
            return None
        return RunResult(
            seed=seed,
            test_images=scenarios.whole.count_test_images(),
            record=record,
            second_data_alone=alone,
            measures=measures_of(record, alone, batch_voting=self.recipe.batch_voting),
            costs=costs_of(record),
        )

    def _complete(self, entry: Entry, seed: int, scenario: Scenario) -> RunRecord | None:
        run = Run(entry, seed, scenario, self.bases[entry.base], self.folder)
        return run.complete(self.accelerator, batch_voting=self.recipe.batch_voting)

    def _scenarios(self, seed: int) -> _Scenarios:
        if seed not in self.scenarios_by_seed:
            self.scenarios_by_seed[seed] = self._cut_scenarios(seed)
        return self.scenarios_by_seed[seed]

    def _cut_scenarios(self, seed: int) -> _Scenarios:
        is_cross_dataset = len(self.recipe.data) == 2
        parts = []
        for data, (train, test) in zip(self.recipe.data, self.splits, strict=True):
            parts.append(Scenario.of(data, train, test, seed, qualified=is_cross_dataset))
        if not is_cross_dataset:
            return _Scenarios(parts[0])
        first, second = parts
        return _Scenarios(first.followed_by(second), second_data_alone=second)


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
