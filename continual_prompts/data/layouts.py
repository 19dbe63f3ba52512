"""What a folder is: a folder per class, a folder of splits, images with a list, or a data set's files."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple, Self

from .cells import cell_text
from .columns import Columns, columns_called, plain
from .folders import NOT_AN_IMAGE, Walk, is_image
from .list_files import ARCHIVE_SUFFIXES, is_list, open_list
from .lists import ROBOFLOW_LIST
from .splits import (
    EVALUATION_SPLITS,
    Splits,
    choose_split,
    is_split_name,
    matching_splits,
    other_words,
    preferences,
    split_kind,
)

logger = logging.getLogger(__name__)

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet", ROBOFLOW_LIST)
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*\.parquet")
_NO_CLASS = re.compile(
    r"(all|raw|jpeg)?[ _-]?(image|img|photo|picture|pic|file|frame|video|clip|data|dataset|archive|upload|jpe?g|png)s?",
    re.IGNORECASE,
)
_SELDOM_A_CLASS = re.compile(
    r"images|imgs|masks|labels|annotations|unlabell?ed|unsorted|pred(ict(ions?)?)?|inference", re.IGNORECASE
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
        return list(filter(is_list, self.files))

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
    lone_name = top.folders[0].name if top.is_wrapper else ""
    may_be_a_class = top.is_wrapper and not (_NO_CLASS.fullmatch(lone_name) or is_split_name(lone_name))
    for contents in _through_wrappers(top):
        if found := _split_folders(contents, is_top=contents is top):
            return _enter_split(contents, found, splits)
        if len(contents.folders) > 1 and not contents.images:
            break
        if is_saved_dataset(contents.path) or parquet_shards(contents):
            return Place(contents.path)
        if len(contents.metadata) == 1 and (not may_be_a_class or _overrules_folder(contents.metadata[0], lone_name)):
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
    _refuse_rival_labels(contents)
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
    else:
        _warn_of_doubtful_folders(contents, images)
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
    files = [file for file in Walk().files(contents.path) if file.suffix.lower() == ".parquet" and is_list(file)]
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
    by_option = "" if splits == EVALUATION_SPLITS else ", or name it with split (--split)"  # --validation has none
    advice = f"Pass one of them, such as {likeliest.path}{by_option}."
    if needs_list:
        advice = _about_lists(contents.lists, splits)
    raise ValueError(f"{contents.path} holds splits ({names}), not classes. {advice}")


def _list_of_split(contents: Contents, splits: Splits) -> Place:
    by_name = {file.name: file for file in contents.lists}
    if isinstance(splits, str) and len(names := matching_splits(splits, by_name)) == 1:
        return Place(by_name[names[0]], splits)
    raise ValueError(f"{contents.path} is not a folder per class. {_about_lists(contents.lists, splits)}")


def _about_lists(lists: Sequence[Path], splits: Splits) -> str:
    """Which to pass. It is never the list of another split."""
    names = [file.name for file in lists]
    fitting = matching_splits(splits, names) or [name for name in names if not split_kind(name)]
    if fitting:
        return f"Pass the list of the labels, such as {lists[0].with_name(fitting[0])}."
    return f"It has no list of labels for the split {preferences(splits)[0]!r}, only {', '.join(names):.200}."


def _labels_in(metadata: Path) -> set[str]:
    """Those of Hugging Face's column "label". Class folders may have metadata too, such as captions or categories."""
    try:
        table = open_list(metadata, Columns())
    except ValueError:  # the folders are read instead, with a warning that names the file
        return set()
    return {cell_text(cell) for name in columns_called("label", table.header) for cell in table.cells(name)} - {""}


def _overrules_folder(metadata: Path, name: str) -> bool:
    """Whether the labels are those of `metadata`, although the lone folder `name` may be a class."""
    if metadata.name == ROBOFLOW_LIST:
        return True
    labels = _labels_in(metadata)
    if labels - {name}:
        logger.warning("Taking the labels from %s. If %r is the class instead, move that file away.", metadata, name)
    return bool(labels)


def _refuse_rival_labels(contents: Contents) -> None:
    """Metadata that numbers the classes, or that names any of the folders, may well agree with them."""
    folders = {plain(folder.name) for folder in contents.folders}
    for metadata in contents.metadata:
        names = {label for label in _labels_in(metadata) if not label.isdecimal()}
        if names and folders.isdisjoint(map(plain, names)):
            raise ValueError(
                f"{metadata} has labels such as {min(names)!r:.60}, and the folders beside it have other names. "
                "Pass that list to use its labels, or move it away if the folders are the classes."
            )


def _warn_of_doubtful_folders(contents: Contents, images: Sequence[str]) -> None:
    inner = {Path(image).parent.relative_to(contents.path) for image in images}
    nested = {folder.parts[0] for folder in inner if len(folder.parts) > 1}
    names = [folder.name for folder in contents.folders]
    lone_split = {name for name in nested if is_split_name(name)} if len(nested) == 1 else set()
    if doubtful := [name for name in names if name in lone_split or _SELDOM_A_CLASS.fullmatch(name)]:
        logger.warning(
            "Reading %s in %s as classes. Move away any folder that is none, or pass the one that holds the classes.",
            ", ".join(f"{name}/" for name in doubtful),
            contents.path,
        )
    elif masks := [folder for folder in inner if folder.name.casefold() == "masks"]:
        logger.warning("Reading %s as images of its class. Move masks away.", contents.path / min(masks))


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
    if lists := list(filter(is_list, files)):
        return f" If {lists[0]} lists them, pass that."
    return f" Its files, such as {files[0]}, have {NOT_AN_IMAGE}: convert them to PNG or TIFF." if files else ""
