"""Images in a `datasets.Dataset` (in memory, in shards, saved to disk or on the Hub), or in a pandas `DataFrame`."""

import re
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
from datasets.packaged_modules.webdataset.webdataset import WebDataset

from .splits import Splits, choose_split, split_kind
from .tables import Table, find_split_column

_MEDIA = (datasets.Image, datasets.Video)


class _DatasetTable(Table):
    is_list = False

    def __init__(self, dataset: datasets.Dataset, name: str, kind: str, folder: Path, split: str | None = None) -> None:
        self.dataset = dataset.with_format(None)
        types = {"image": _MEDIA, "clip": datasets.Video, "label": datasets.ClassLabel}
        typed = {role: self._columns_of(feature) for role, feature in types.items()}
        name = f"the split {split!r} of {name}" if split else name
        super().__init__(name, kind, dataset.column_names, folder, range(len(dataset)), typed=typed, split=split)

    def cells(self, column: str) -> Sequence[Any]:
        values = self.dataset.select_columns(column)[:][column]
        by_id = dict(enumerate(self.class_names(column)))  # -1 marks an unlabelled row
        return [by_id.get(value, value) for value in values] if by_id else values

    def image_cells(self, column: str) -> Sequence[Any]:
        return _Undecoded(self.dataset, column)

    def scalar_columns(self) -> list[str]:
        scalars = self._columns_of((datasets.Value, datasets.ClassLabel))
        return [name for name in scalars if "binary" not in self.dataset.features[name].dtype]

    def class_names(self, column: str) -> list[str]:
        return getattr(self.dataset.features[column], "names", [])

    def _columns_of(self, types: Any) -> list[str]:
        return [name for name, feature in self.dataset.features.items() if isinstance(feature, types)]


class _Undecoded(Sequence[Any]):
    """Reads one row at a time, so that the images stay on disk."""

    def __init__(self, dataset: datasets.Dataset, column: str) -> None:
        feature = dataset.features[column]
        if not isinstance(feature, (*_MEDIA, datasets.Value, dict)):
            raise ValueError(f"The column {column!r} must hold Image or Video values, paths or bytes, not {feature}.")
        rows = dataset.select_columns(column)
        self.rows = rows.cast_column(column, type(feature)(decode=False)) if isinstance(feature, _MEDIA) else rows
        self.column = column

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index][self.column]


def open_object(data: Any, splits: Splits) -> Any:
    """A `Dataset`, a `DatasetDict` or a `DataFrame` as a `Table`, and anything else as it is."""
    if isinstance(data, datasets.Dataset | datasets.DatasetDict):
        return _table(data, "the data set", "a data set", Path(), splits)
    if isinstance(data, pd.DataFrame):
        rows = list(data.astype(object).itertuples(index=False, name=None))
        places = [f"Row {index} of the DataFrame" for index in data.index]
        return Table("the DataFrame", "a DataFrame", [*map(str, data.columns)], Path(), rows, places)
    return data


def open_hub(name: str, splits: Splits) -> Table:
    try:
        data = datasets.load_dataset(name)
    except Exception as error:  # the kind depends on the HTTP client, and on the version of datasets
        raise FileNotFoundError(
            f"{name} is no file or folder, and did not load as a data set from the Hub: {error}"
        ) from error
    return _table(data, name, "a Hub data set", Path(), splits)


def open_saved(folder: Path, splits: Splits) -> Table:
    return _table(datasets.load_from_disk(str(folder.resolve())), str(folder), "a saved data set", folder, splits)


def open_shard(file: Path) -> Table:
    return _DatasetTable(_load([file], file), str(file), f"the {_format(file)} file {file.name}", file.parent)


def open_shards(folder: Path, shards: dict[str, list[Path]], splits: Splits) -> Table:
    """`shards` has the folder's Parquet or WebDataset files, by split. Only those of one split are loaded."""
    names = list(shards)
    is_whole = names == ["other"] or (len(names) == 1 and not isinstance(splits, str))
    split = None if is_whole else choose_split(splits, names, folder)
    files = shards[split or names[0]]
    if files[0].parent != files[-1].parent:
        raise ValueError(f"{folder} holds several data sets. Pass one folder, such as {files[0].parent}.")
    table = _DatasetTable(_load(files, folder), str(folder), f"{len(files)} {_format(files[0])} file(s)", folder, split)
    if is_whole and split_kind(names[0]) and find_split_column(table) is None:
        table.split = names[0]
    return table


def _table(data: Any, name: str, kind: str, folder: Path, splits: Splits) -> Table:
    if isinstance(data, datasets.Dataset):
        return _DatasetTable(data, name, kind, folder)
    if len(data) == 1:  # the Hub calls a lone table "train", even if a column divides it further
        whole = _DatasetTable(next(iter(data.values())), name, kind, folder)
        column = find_split_column(whole, splits)
        if column and len(column.splits) > 1:
            return whole
    split = choose_split(splits, [str(key) for key in data], name)
    return _DatasetTable(data[split], name, kind, folder, split)


def _format(file: Path) -> str:
    return "Parquet" if file.suffix.lower() == ".parquet" else "WebDataset"


def _load(files: Sequence[Path], where: Path) -> datasets.Dataset:
    patterns = [re.sub(r"([*?[])", r"[\1]", str(file.absolute())) for file in files]  # it takes globs
    try:
        if _format(files[0]) == "Parquet":
            return datasets.Dataset.from_parquet(patterns)
        builder = WebDataset(data_files={"train": patterns})  # load_dataset would report each use to a counter
        builder.download_and_prepare()
        data = builder.as_dataset("train").flatten()
        fields = {name: name.removeprefix("json.") for name in data.column_names}
        return data.rename_columns({name: field for name, field in fields.items() if field not in fields})
    except (ValueError, tarfile.TarError, datasets.exceptions.DatasetGenerationError) as error:
        raise ValueError(f"Cannot read {where} as {_format(files[0])}: {error.__cause__ or error}") from error
