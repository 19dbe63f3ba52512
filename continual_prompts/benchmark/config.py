"""A benchmark's config, as its TOML file gives it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from ..data.names import clean_name
from ..methods.config import MethodConfig
from ..methods.registry import method_named
from ..training.config import TrainingConfig
from ..utils.settings import Count, Index, Settings, checked, refuse_unknown

BASELINE = "No prompts (class means)"
_SCIKIT_LEARN = "scikit-learn"  # which needs all images at once
_PROMPT_FREE = ("simplecil", "ranpac")
_ROW_SETTINGS = ("name", "method", "joint")
_TRAINING_SETTINGS = [name for name in TrainingConfig.field_names() if name not in ("seed", "checkpoint_dir")]
_COMMON_SETTINGS = ("base", "seeds", *_TRAINING_SETTINGS)

_Source = Annotated[str, Field(pattern=r"\S", description="a Hub name or a folder")]
_TestShare = Annotated[float, Field(gt=0, lt=1, description="a number above 0 and below 1")]
_Span = Annotated[tuple[Index, Index], Field(description="a pair [first, last] of whole numbers from 0")]
_Module = Annotated[str, Field(pattern=r"^\w+(\.\w+)*$", description='a module, such as "my_package.methods"')]


@dataclass(kw_only=True)
class DataConfig(Settings):
    """One data set, and how it is cut into tasks. docs/benchmarks.md explains each setting."""

    name: str
    source: _Source
    image_column: str | None = None
    label_column: str | None = None
    image_folder: str | None = None
    skip_unreadable: bool = False
    test_share: _TestShare | None = None
    class_texts: dict[str, str] = field(default_factory=dict)
    class_order: Literal["listed", "seeded"] | tuple[str | int, ...] = "listed"
    classes: Count | None = None
    tasks: Count | None = None
    first_task_classes: Count | None = None
    task_column: str | None = None
    task_values: tuple[str | int, ...] = ()
    task_classes: tuple[_Span, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = clean_name(self.name)
        if (self.tasks is None) == (self.task_column is None):
            raise ValueError(f"The data {self.name} needs either tasks, a count, or task_column.")
        if self.first_task_classes and (self.tasks or 1) == 1:
            raise ValueError("first_task_classes needs tasks of 2 or more.")
        if self.task_values and not self.task_column:
            raise ValueError("task_values needs task_column.")
        if self.task_classes and len(self.task_classes) != len(self.task_values):
            raise ValueError("task_classes needs a pair [first, last] for each of task_values.")


@dataclass(kw_only=True)
class Entry(Settings):
    """One row of the results."""

    name: str
    method: str
    base: str
    seeds: tuple[Index, ...]
    joint: bool  # whether it learns all tasks as one, as a bound
    config: MethodConfig
    training: TrainingConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        self.name = clean_name(self.name)
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise ValueError("Give the seeds as a list without repeats, such as seeds = [0, 1, 2].")

    @property
    def is_baseline(self) -> bool:
        is_continual_baseline = self.method in _PROMPT_FREE and not self.joint and not self.config.lora_rank
        return is_continual_baseline or self.method == _SCIKIT_LEARN

    @property
    def view(self) -> str:
        """How it sees the images. Only methods that share this can be compared fairly."""
        size = f" at {self.config.image_size} px" if self.config.image_size else ""
        framing = {None: "", True: ", cropped", False: ", uncropped"}[self.config.center_crop]
        return f"{self.base}{size}{framing}"


@dataclass(kw_only=True)
class BenchmarkConfig(Settings):
    title: str = "Benchmark"
    seeds: tuple[Index, ...] = (0,)
    batch_voting: bool = False
    imports: tuple[_Module, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    data: tuple[DataConfig, ...]
    methods: tuple[dict[str, Any], ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.data) not in (1, 2) or len({data.name for data in self.data}) < len(self.data):
            raise ValueError("Give one [[data]] table, or two with different names for a cross-dataset run.")
        if not self.methods:
            raise ValueError("Give at least one [[methods]] table.")
        for name in self.settings:
            if name in self.field_names() and name != "seeds":
                raise ValueError(f"{name} belongs at the top of the file, above [settings].")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        for name, value in values.items():
            if name in ("data", "methods") and isinstance(value, dict):
                raise ValueError(f"Write [[{name}]], with double brackets.")
            if name not in cls.field_names() and name in (*_COMMON_SETTINGS, *MethodConfig.field_names()):
                raise ValueError(f"{name} belongs under [settings].")
        return super().from_dict(values)

    def with_data(self, sources: Sequence[Any] | None, skip_unreadable: bool) -> Self:
        sources = sources or [one.source for one in self.data]
        if len(sources) != len(self.data):
            raise ValueError(f"The file has {len(self.data)} data set(s), so give the data as often.")
        data = [
            replace(one, source=source, skip_unreadable=skip_unreadable or one.skip_unreadable)
            for one, source in zip(self.data, sources, strict=True)
        ]
        return replace(self, data=tuple(data))

    def with_settings(self, **settings: Any) -> Self:
        """Those that are not None replace the file's own, for every method."""
        given = {name: value for name, value in settings.items() if value is not None}
        replaced = {*given, "steps"} if "epochs" in given else {*given}
        tables = (self.settings, *self.methods)
        shared, *rows = [{name: value for name, value in table.items() if name not in replaced} for table in tables]
        seeds = given.pop("seeds", self.seeds)
        return replace(self, seeds=seeds, settings=shared | given, methods=tuple(rows))

    def entries(self) -> list[Entry]:
        """The file's methods, and a prompt-free baseline for each base and image size that lacks one."""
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
                name = f"{BASELINE}, {view}" if len(views) > 1 else BASELINE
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
        other = compared[0]
        view = {"base": other.base, "image_size": other.config.image_size, "center_crop": other.config.center_crop}
        entry = self._entry({"method": "simplecil", "lora_rank": 0, "classifier": "paper", "seeds": seeds, **view})
        entry.name = name  # which holds the base's name as it is
        return entry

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
        return Entry(
            name=row.get("name", method.name),
            method=method.name,
            base=values.get("base", method.method_class.default_base),
            seeds=values["seeds"],
            joint=method.name == _SCIKIT_LEARN or row.get("joint", False),
            config=method.config_class(**{name: values[name] for name in own if name in values}),
            training=TrainingConfig(**{name: values[name] for name in _TRAINING_SETTINGS if name in values}),
        )
