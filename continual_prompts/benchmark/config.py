"""A benchmark's recipe, as its TOML file gives it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal, NamedTuple, Self

from ..data.names import clean_name
from ..methods.config import MethodConfig
from ..methods.registry import method_named
from ..training.config import TrainingConfig
from ..utils.settings import Count, Fraction, Index, Settings, checked, refuse_unknown

BASELINE = "No prompts (class means)"
_SCIKIT_LEARN = "scikit-learn"  # which needs all images at once
_PROMPT_FREE = ("simplecil", "ranpac")
_ROW_SETTINGS = ("name", "method", "joint")
_TRAINING_SETTINGS = [name for name in TrainingConfig.field_names() if name not in ("seed", "checkpoint_dir")]
_COMMON_SETTINGS = ("base", "seeds", *_TRAINING_SETTINGS)


@dataclass(kw_only=True)
class DataConfig(Settings):
    """One data set, and how it is cut into tasks. docs/benchmarks.md explains each setting."""

    name: str
    source: str
    image_column: str | None = None
    label_column: str | None = None
    image_folder: str | None = None
    skip_unreadable: bool = False
    test_share: Fraction | None = None
    class_texts: dict[str, str] = field(default_factory=dict)
    class_order: Literal["listed", "seeded"] | tuple[str | int, ...] = "listed"
    classes: Count | None = None
    tasks: Count | None = None
    first_task_classes: Count | None = None
    task_column: str | None = None
    task_values: tuple[str | int, ...] = ()
    task_classes: tuple[tuple[Index, ...], ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = clean_name(self.name)
        if (self.tasks is None) == (self.task_column is None):
            raise ValueError(f"The data {self.name} needs either tasks, a count, or task_column.")
        if self.first_task_classes and (self.tasks or 1) == 1:
            raise ValueError("first_task_classes needs tasks of 2 or more.")
        if self.task_values and not self.task_column:
            raise ValueError("task_values needs task_column.")
        if self.task_classes and [len(span) for span in self.task_classes] != [2] * len(self.task_values):
            raise ValueError("task_classes needs a pair [first, last] for each of task_values.")
        if not self.source.strip():
            raise ValueError(f"The source of {self.name} is empty. Give a Hub name or a folder.")
        if self.test_share in (0, 1):
            raise ValueError("test_share must leave images for both training and testing.")


class View(NamedTuple):
    """How a method sees the images. Only methods that share this can be compared fairly."""

    base: str
    image_size: int | None
    center_crop: bool | None

    @property
    def label(self) -> str:
        size = f" at {self.image_size} px" if self.image_size else ""
        framing = {None: "", True: ", cropped", False: ", uncropped"}[self.center_crop]
        return f"{self.base}{size}{framing}"


class Entry(NamedTuple):
    """One row of the results."""

    name: str
    method: str
    base: str
    seeds: tuple[int, ...]
    joint: bool  # whether it learns all tasks as one, as a bound
    config: MethodConfig
    training: TrainingConfig

    @property
    def is_baseline(self) -> bool:
        is_continual_baseline = self.method in _PROMPT_FREE and not self.joint and not self.config.lora_rank
        return is_continual_baseline or self.method == _SCIKIT_LEARN

    @property
    def view(self) -> View:
        return View(self.base, self.config.image_size, self.config.center_crop)


@dataclass(kw_only=True)
class BenchmarkConfig(Settings):
    title: str = "Benchmark"
    seeds: tuple[Index, ...] = (0,)
    batch_voting: bool = False
    imports: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    data: tuple[DataConfig, ...]
    methods: tuple[dict[str, Any], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.data) not in (1, 2) or len({data.name for data in self.data}) < len(self.data):
            raise ValueError("A recipe has one [[data]] table, or two with different names for a cross-dataset run.")
        top_only = set(self.field_names()) - {"seeds"}
        misplaced = sorted(top_only.intersection(self.settings))
        if misplaced:
            raise ValueError(f"{misplaced[0]} belongs at the top of the recipe, above [settings].")
        if not self.methods:
            raise ValueError("A recipe needs at least one [[methods]] table.")
        if not all(part.isidentifier() for module in self.imports for part in module.split(".")):
            raise ValueError(f'imports lists modules, such as "my_package.methods", unlike {list(self.imports)}.')

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        for name, value in values.items():
            if name in ("data", "methods") and isinstance(value, dict):
                raise ValueError(f"Write [[{name}]], with double brackets.")
            if name not in cls.field_names() and name in (*_COMMON_SETTINGS, *MethodConfig.field_names()):
                raise ValueError(f"{name} belongs under [settings].")
        return super().from_dict(values)

    def entries(self) -> list[Entry]:
        """The recipe's methods, and a prompt-free baseline for each base and image size that lacks one."""
        for module in self.imports:  # which registers its methods
            import_module(module)
        entries = []
        for number, row in enumerate(self.methods, start=1):
            try:
                entries.append(self._entry(row))
            except ValueError as error:
                raise ValueError(f"For [[methods]] table {number}: {error}") from None
        known = dict.fromkeys(name for entry in entries for name in entry.config.field_names())
        refuse_unknown("setting", self.settings, [*_COMMON_SETTINGS, *known])
        views = dict.fromkeys(entry.view for entry in entries)
        for view in views:
            compared = [entry for entry in entries if entry.view == view]
            if not any(entry.is_baseline for entry in compared):
                name = f"{BASELINE}, {view.label}" if len(views) > 1 else BASELINE
                entries.append(self._baseline(name, compared))
        names = [entry.name for entry in entries]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"Two methods are called {name!r}. Give each a name of its own.")
        return entries

    def _baseline(self, name: str, compared: list[Entry]) -> Entry:
        seeds = list(dict.fromkeys(seed for entry in compared for seed in entry.seeds))
        # It draws no random numbers, so only another class order would give it another result.
        if not any(data.class_order == "seeded" for data in self.data):
            seeds = seeds[:1]
        view = compared[0].view
        row = {"method": "simplecil", "lora_rank": 0, "classifier": "paper", **view._asdict(), "seeds": seeds}
        return self._entry(row)._replace(name=name)

    def _entry(self, row: dict[str, Any]) -> Entry:
        if "method" not in row:
            raise ValueError('Each [[methods]] table needs a method, such as method = "rainbow".')
        if row["method"] == _SCIKIT_LEARN:
            import_module(".scikit_learn", __package__)
        method = method_named(checked("method", row["method"], str))
        own = method.config_class.field_names()
        refuse_unknown("setting", row, [*_ROW_SETTINGS, *_COMMON_SETTINGS, *own])
        shared = dict(self.settings)
        if "epochs" in row or "steps" in row:
            shared |= {"epochs": None, "steps": None}
        values = {"seeds": self.seeds, **shared, **row}
        seeds = checked("seeds", values["seeds"], tuple[Index, ...])
        if not seeds or len(set(seeds)) < len(seeds):
            raise ValueError("Give the seeds as a list without repeats, such as seeds = [0, 1, 2].")
        return Entry(
            name=clean_name(checked("name", row.get("name", method.name), str)),
            method=method.name,
            base=checked("base", values.get("base", method.method_class.default_base), str),
            seeds=seeds,
            joint=checked("joint", row.get("joint", False), bool) or method.name == _SCIKIT_LEARN,
            config=method.config_class(**{name: values[name] for name in own if name in values}),
            training=TrainingConfig(**{name: values[name] for name in _TRAINING_SETTINGS if name in values}),
        )
