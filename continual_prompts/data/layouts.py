"""What a folder is: a folder per class, a folder of splits, images with a list, or a data set's files."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple, Self

from .folders import NOT_AN_IMAGE, Walk, is_image
from .splits import Splits, choose_split, matching_splits, other_words, split_kind

logger = logging.getLogger(__name__)

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_LIST_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_LIST_WORDS = re.compile(r"label|annotation|list|project-\d", re.IGNORECASE)  # by which a .txt or .json file is one
_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")  # Hugging Face's and Roboflow's
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*\.parquet")
_SPLIT = re.compile(
    r"(train(ing)?|test(ing)?|val(id(ation)?)?|eval|dev)([ _-]?(set|data|images)|\d{4})?", re.IGNORECASE
)
_NO_CLASS = re.compile(
    r"(all|raw|jpeg)?[ _-]?(image|img|photo|picture|pic|file|frame|video|clip|data|dataset|archive|upload|jpe?g|png)s?",
    re.IGNORECASE,
)


class Contents(NamedTuple):
    """What lies directly in a folder."""

    path: Path
    folders: list[Path]  # those that hold images, at any depth
    files: list[Path]

    @classmethod
    def of(cls, path: Path) -> Self:
        entries = Walk().entries(path)
        folders = [entry for entry in entries if entry.is_dir() and any(map(is_image, Walk().files(entry, (path,))))]
        return cls(path, folders, [entry for entry in entries if not entry.is_dir()])

    @property
    def images(self) -> list[Path]:
        return list(filter(is_image, self.files))

    @property
    def lists(self) -> list[Path]:
        return list(filter(_is_list, self.files))

    @property
    def metadata(self) -> list[Path]:
        return [file for file in self.files if file.name.lower() in _METADATA]

    @property
    def is_wrapper(self) -> bool:
        return len(self.folders) == 1 and not self.images


class Place(NamedTuple):
    path: Path  # a list, a data set's folder or a folder per class
    split: str | None = None  # which it is, if it was chosen among several


class ClassFolders(NamedTuple):
    images: list[str]
    labels: list[str]
    left_out: list[str]


def find_data(root: Path, splits: Splits) -> Place:
    """What to read, for a user who gave the folder `root`."""
    top = Contents.of(root)
    # A lone folder may be a class, such as heron/, unless it is called images/ or the like.
    lone_name = top.folders[0].name if top.is_wrapper else None
    may_be_a_class = lone_name is not None and not (_NO_CLASS.fullmatch(lone_name) or _SPLIT.fullmatch(lone_name))
    for contents in _through_wrappers(top):
        if found := _split_folders(contents, is_top=contents is top):
            return _enter_split(contents, found, splits)
        if len(contents.folders) > 1 and not contents.images:
            break
        if is_saved_dataset(contents.path) or parquet_shards(contents):
            return Place(contents.path)
        if len(contents.metadata) == 1 and (not may_be_a_class or _mentions_labels(contents.metadata[0])):
            return Place(contents.metadata[0])
        if contents.lists and not may_be_a_class:
            return _list_of_split(contents, splits)
    return Place(root)


def read_class_folders(root: Path) -> ClassFolders:
    """The images under `root`, and for each the name of its top folder."""
    contents = Contents.of(root)
    if contents.images:
        raise ValueError(
            f"{contents.images[0]} has no class: {root} must hold a folder per class, with the images inside. "
            "Or pass a list of files and labels."
        )
    walk = Walk()
    images = []
    labels = []
    for folder in filter(Path.is_dir, walk.entries(root)):
        if not (found := walk.images(folder, (root,))):
            walk.left_out[folder] = "it holds no images"
        images += found
        labels += [folder.name] * len(found)
    if not images:
        raise ValueError(f"{root} holds no labelled images.{_about_other_files(root)}")
    walk.left_out |= dict.fromkeys(contents.lists, "the folders give the classes; to use this list, pass it instead")
    walk.warn()
    if contents.is_wrapper:
        _warn_of_one_class(contents)
    left_out = dict.fromkeys(contents.files, NOT_AN_IMAGE) | walk.left_out
    return ClassFolders(images, labels, [f"{path}: {reason}" for path, reason in left_out.items()])


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def parquet_shards(contents: Contents) -> dict[str, list[Path]]:
    """The folder's Parquet files by split, if they are its data. Those of no split come under "other"."""
    if len(contents.folders) > 1:
        return {}
    files = [file for file in Walk().files(contents.path) if file.suffix.lower() == ".parquet"]
    if contents.folders or contents.images:  # beside images, a lone Parquet file is a list of them
        files = [file for file in files if _SHARD.fullmatch(file.name)]
    shards: dict[str, list[Path]] = {}
    for file in files:
        numbered = _SHARD.fullmatch(file.name)
        stem = numbered[1] if numbered else file.stem
        folder = file.parent.name if file.parent != contents.path else ""
        named = [name for name in (stem, folder) if split_kind(name)]
        split = re.sub(r"[-_]?\d+$", "", named[0]) if named else stem if numbered else "other"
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
    named = [folder for folder in folders if _SPLIT.fullmatch(folder.name)]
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


def _enter_split(contents: Contents, folders: list[Path], splits: Splits) -> Place:
    by_name = {folder.name: _unwrapped(folder) for folder in folders}
    likeliest = Contents.of(by_name[(matching_splits(splits, by_name) or list(by_name))[0]])
    needs_list = bool(contents.lists) and not likeliest.folders and not likeliest.metadata
    if isinstance(splits, str) and needs_list:
        return _list_of_split(contents, splits)
    if isinstance(splits, str):
        name = choose_split(splits, by_name, contents.path)
        return Place(find_data(by_name[name], [name]).path, name)
    names = " and ".join(f"{name}/" for name in by_name)
    advice = f"Pass one of them, such as {likeliest.path}, or name it with split (--split)."
    if needs_list:
        advice = f"Pass the list of their labels, such as {_likeliest(contents.lists, splits)}."
    raise ValueError(f"{contents.path} holds splits ({names}), not classes. {advice}")


def _list_of_split(contents: Contents, splits: Splits) -> Place:
    by_name = {file.name: file for file in contents.lists}
    if isinstance(splits, str) and len(names := matching_splits(splits, by_name)) == 1:
        return Place(by_name[names[0]], splits)
    raise ValueError(
        f"{contents.path} is not a folder per class, but it holds a list. "
        f"Pass that, such as {_likeliest(contents.lists, splits)}."
    )


def _likeliest(lists: Sequence[Path], splits: Splits) -> Path:
    return min(lists, key=lambda file: (not matching_splits(splits, [file.name]), "submission" in file.name))


def _is_list(file: Path) -> bool:
    suffix = file.suffix.lower()
    is_named_like_one = bool(split_kind(file.stem) or _LIST_WORDS.search(file.stem))
    return suffix in _LIST_SUFFIXES or (suffix in (".txt", ".json") and is_named_like_one)


def _mentions_labels(metadata: Path) -> bool:
    """A class's own folder may have metadata too, such as captions."""
    if metadata.suffix == ".parquet" or metadata.name == "_classes.csv":
        return True
    with metadata.open("rb") as file:
        return re.search(rb"\b(labels?|class|category|target)\b", file.readline(10_000), re.IGNORECASE) is not None


def _warn_of_one_class(top: Contents) -> None:
    *_, innermost = _through_wrappers(top)
    advice = ""
    if innermost.lists:
        advice = f" If {innermost.lists[0]} has the labels, pass that."
    elif innermost.folders:
        advice = f" If {innermost.folders[0].name}/ and the folders beside it are the classes, pass {innermost.path}."
    logger.warning("%s has only one folder, so every image gets the class %r.%s", top.path, top.folders[0].name, advice)


def _about_other_files(root: Path) -> str:
    files = list(Walk().files(root))
    if archives := [file for file in files if file.suffix.lower() in ARCHIVE_SUFFIXES]:
        return f" {archives[0]} is an archive: unpack it first."
    if lists := list(filter(_is_list, files)):
        return f" If {lists[0]} lists them, pass that."
    return f" Its files, such as {files[0]}, have {NOT_AN_IMAGE}: convert them to PNG or TIFF." if files else ""
