"""What a folder is: a folder per class, a folder of splits, images with a list, or a data set's files."""

import re
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import NamedTuple, Self

from .folders import Walk, is_image
from .lists import ROBOFLOW_LIST, is_list, is_webdataset, open_list
from .splits import EVALUATION_SPLITS, Splits, choose_split, is_split_name, matching_splits, other_words, split_kind
from .tables import Columns, cell_text, columns_called

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "labels.json", ROBOFLOW_LIST)
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*\.parquet")
CONTAINER = re.compile(  # a folder's name that says nothing of what its images show
    r"(all|raw|jpeg)?[ _-]?"
    r"(image|img|photo|picture|pic|file|frame|video|clip|media|data|dataset|archive|upload|download|jpe?g|png)s?",
    re.IGNORECASE,
)


class Contents(NamedTuple):
    """What lies directly in a folder."""

    path: Path
    folders: list[Path]  # those that hold images, at any depth
    images: list[Path]
    lists: list[Path]
    others: list[Path]

    @classmethod
    def of(cls, path: Path) -> Self:
        contents = cls(path, [], [], [], [])
        for entry in Walk().entries(path):
            if not entry.is_dir():
                files = contents.images if is_image(entry) else contents.lists if is_list(entry) else contents.others
                files.append(entry)
            elif any(map(is_image, Walk().files(entry, (path,)))):
                contents.folders.append(entry)
        return contents

    @property
    def metadata(self) -> list[Path]:
        return [file for file in self.lists if file.name.lower() in _METADATA]

    @property
    def is_saved(self) -> bool:
        """Whether a data set's `save_to_disk` wrote it."""
        names = {file.name for file in self.others}
        return "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names

    @property
    def has_label_files(self) -> bool:
        """As an unpacked WebDataset shard has: 1.cls beside 1.jpg."""
        return bool(self.images) and any(file.suffix == ".cls" for file in self.others)

    @property
    def is_wrapper(self) -> bool:
        return len(self.folders) == 1 and not self.images


class Place(NamedTuple):
    path: Path  # a list, a data set's folder or a folder per class
    split: str | None = None  # which it is, if it was chosen among several


def find_data(root: Path, splits: Splits, has_class_folders: bool = False) -> Place:
    """What to read, for a user who gave the folder `root`, and may have said that it `has_class_folders`."""
    top = Contents.of(root)
    # A lone folder may be a class, such as heron/, unless it is called images/ or the like.
    lone_name = top.folders[0].name if top.is_wrapper else ""
    may_be_a_class = top.is_wrapper and not (CONTAINER.fullmatch(lone_name) or is_split_name(lone_name))
    for contents in _through_wrappers(top):
        if found := _split_folders(contents, is_top=contents is top):
            return _enter_split(contents, found, splits, has_class_folders)
        if has_class_folders or (len(contents.folders) > 1 and not contents.images):
            continue
        if contents.is_saved or shards_in(contents) or contents.has_label_files:
            return Place(contents.path)
        if len(contents.metadata) == 1 and (not may_be_a_class or _has_labels(contents.metadata[0])):
            return Place(contents.metadata[0])
        if contents.lists and not may_be_a_class:
            return _list_of_split(contents, splits)
    for contents in _through_wrappers(top):  # the classes may lie in images/, as images/heron/ does
        is_container = contents.is_wrapper and CONTAINER.fullmatch(contents.folders[0].name)
        if not is_container or Contents.of(contents.folders[0]).images:
            return Place(contents.path)
    return Place(root)


def shards_in(contents: Contents) -> dict[str, list[Path]]:
    """The folder's Parquet or WebDataset files by split, if they are its data. Those of no split come under "other"."""
    if len(contents.folders) > 1:
        return {}
    everything = list(Walk().files(contents.path))
    files = [file for file in everything if file.suffix.lower() == ".parquet" and is_list(file)]
    if contents.folders or contents.images:  # beside images, a lone Parquet file is a list of them
        files = [file for file in files if _SHARD.fullmatch(file.name)]
    else:
        files = list(filter(is_webdataset, everything)) or files
    shards: dict[str, list[Path]] = {}
    for file in files:
        numbered = _SHARD.fullmatch(file.name)
        stem = numbered[1] if numbered else file.stem
        folder = file.parent.name if file.parent != contents.path else ""
        named = [name for name in (stem, folder) if split_kind(name)]
        split = re.sub(r"([-_]?\d+)+$", "", named[0]) if named else stem if numbered else "other"
        shards.setdefault(split, []).append(file)
    return shards


def _through_wrappers(contents: Contents) -> Iterator[Contents]:
    """A folder, and those inside it for as long as there is only one, as unpacking an archive leaves them."""
    seen = set()
    while contents.path.resolve() not in seen:  # links may lead round in a circle
        seen.add(contents.path.resolve())
        yield contents
        if contents.is_wrapper:
            contents = Contents.of(contents.folders[0])


def _split_folders(contents: Contents, *, is_top: bool) -> list[Path]:
    """The folders that are splits. One called "train" among others is a class, whatever it holds."""
    folders = contents.folders
    named = [folder for folder in folders if is_split_name(folder.name)]
    nested = any(path.is_dir() or path.name in _METADATA for split in named for path in Walk().entries(split))
    if (nested and (len(named) > 1 or named == folders)) or (is_top and len(named) > 1 and named == folders):
        return named

    worded = [folder for folder in folders if split_kind(folder.name)]  # such as seg_train and seg_test
    pairs = [pair for pair in combinations(worded, 2) if split_kind(pair[0].name) != split_kind(pair[1].name)]
    if not pairs:
        return []
    inside = {folder: {path.name for path in Contents.of(_unwrapped(folder)).folders} for folder in folders}
    shared = {name for first, second in pairs for name in inside[first] & inside[second]}
    are_alike = len({other_words(folder.name) for folder in worded}) == 1
    others_share_them = any(shared & inside[folder] for folder in folders if folder not in worded)  # as with years
    if (shared and (are_alike or not others_share_them)) or (is_top and are_alike and worded == folders):
        return worded
    return []


def _unwrapped(split: Path) -> Path:
    """Kaggle's seg_train/ holds only another seg_train/."""
    return split / split.name if Contents.of(split).folders == [split / split.name] else split


def _enter_split(contents: Contents, folders: list[Path], splits: Splits, has_class_folders: bool) -> Place:
    by_name = {folder.name: _unwrapped(folder) for folder in folders}
    likeliest = Contents.of(by_name[(matching_splits(splits, by_name) or list(by_name))[0]])
    if contents.lists and not likeliest.folders and not likeliest.metadata:
        return _list_of_split(contents, splits)
    if isinstance(splits, str):
        name = choose_split(splits, by_name, contents.path)
        return Place(find_data(by_name[name], [name], has_class_folders).path, name)
    names = " and ".join(f"{name}/" for name in by_name)
    by_option = "" if splits == EVALUATION_SPLITS else ", or name it with split (--split)"  # --validation has none
    raise ValueError(
        f"{contents.path} holds splits ({names}), not classes. Pass one of them, such as {likeliest.path}{by_option}."
    )


def _list_of_split(contents: Contents, splits: Splits) -> Place:
    """The one that the user's own choice of a split means. The list of another split is never even suggested."""
    names = [file.name for file in contents.lists]
    fitting = matching_splits(splits, names)
    if isinstance(splits, str) and len(fitting) == 1:
        return Place(contents.path / fitting[0], splits)
    wanted = splits if isinstance(splits, str) else splits[0]
    advice = f"It has no list of labels for the split {wanted!r}, only {', '.join(names):.200}."
    if fitting := fitting or [name for name in names if not split_kind(name)]:
        files = " or ".join(str(contents.path / name) for name in fitting[:5])
        advice = f"Pass the list of the images and their labels, if need be saved as CSV, such as {files}."
    raise ValueError(f"{contents.path} is not a folder per class. {advice}")


def _has_labels(metadata: Path) -> bool:
    """In Hugging Face's column "label". A class's folder may have metadata too, such as captions."""
    try:
        table = open_list(metadata, Columns())
    except ValueError:  # the file is named when the folder is read as a class
        return False
    cells = (cell for name in columns_called("label", table.header) for cell in table.cells(name))
    return metadata.name == ROBOFLOW_LIST or any(map(cell_text, cells))
