"""A folder per class. Where the folders may be something else, the user must say which level holds the classes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from ..names import NoLabelsError, means_unlabelled
from .folders import NOT_AN_IMAGE, Walk
from .layouts import CONTAINER, Contents
from .lists import is_list, open_list
from .splits import ALL_ROWS, TRAINING_SPLITS, Splits, choose_split, is_split_name, preferences, split_kind
from .tables import Columns, cell_text, plain

_MASKS = re.compile(r"(mask|label|annotation|seg|segmentation|gt|groundtruth|depth)s?")
_NEVER_A_CLASS = re.compile(r"imgs?|(jpeg)?images|labell?ed|test(ing|set|data|images)?")

Trail = tuple[str, ...]  # the folders on the way from the root to an image


def chosen_level(columns: Columns) -> int | None:
    """The levels of folders are a folder's columns: folder1, folder2, and so on."""
    match = re.fullmatch(r"folder([1-9])", plain(columns.label or ""))
    return int(match[1]) if match else None


def read_class_folders(root: Path, splits: Splits, chosen: int | None) -> tuple[dict[str, str], str | None, list[str]]:
    """Each image's folder at the `chosen` level or else the first, the split that was read, and what was left out."""
    level = chosen or 1
    walk = Walk(partial(_why_left_out, len(root.parts) + level))
    trails = {image: Path(image).parts[len(root.parts) : -1] for image in walk.images(root)}
    if not trails:
        examples = "".join(f" {path} is left out: {reason}." for path, reason in list(walk.left_out.items())[:3])
        raise ValueError(
            f"{root} holds no labelled images.{examples} Unpack any archive, convert other formats to PNG or TIFF, "
            "or pass a list of files and labels."
        )
    split, trails, other_splits = _of_split(root, trails, level, splits)
    if stray := next((image for image, trail in trails.items() if len(trail) < level), None):
        raise (ValueError if any(trails.values()) else NoLabelsError)(
            f"{stray} has no class: {root} must hold a folder per class, with the images inside. "
            "Or pass a list of files and labels."
        )
    others = [path for path, reason in walk.left_out.items() if reason == NOT_AN_IMAGE]
    counts = Counter(trails.values())
    if not chosen and (doubt := _other_level(counts) or _other_labels(root, counts, others) or _no_class(root, counts)):
        raise ValueError(
            f"Cannot tell the classes of {root}. {doubt} If the folders directly in it are the classes, give "
            "label_column (--label-column) folder1."
        )
    top = Contents.of(root)
    for path in sorted(filter(Path.is_dir, set(walk.entries(root)).difference(top.folders))):
        walk.left_out[path] = "it holds no images"
    walk.left_out |= dict.fromkeys(top.lists, "the folders give the classes; to use this list, pass it instead")
    left_out = [f"{path}: {reason}" for path, reason in walk.left_out.items()]
    for file in top.others:  # such as a README, which is worth no warning
        walk.left_out.pop(file, None)
    walk.warn()
    return {image: trail[level - 1] for image, trail in trails.items()}, split, left_out + other_splits


def _why_left_out(class_depth: int, folder: Path) -> str | None:
    if len(folder.parts) > class_depth:
        return "it holds the masks of other images" if _holds_masks(folder) else None
    if not means_unlabelled(folder.name):
        return None
    others = [other for other in Contents.of(folder.parent).folders if not means_unlabelled(other.name)]
    names = [plain(other.name) for other in others if Contents.of(other).images]
    own = plain(folder.name)
    # As no_label/ is beside torn_label/, and unsorted/ beside sorted/.
    is_a_class = any(own == f"un{name}" or (own == "nolabel" and name.endswith("label")) for name in names)
    return None if is_a_class else "its name says that it is not labelled yet; rename it if it is a class"


def _holds_masks(folder: Path) -> bool:
    """Whether it is named so, and one other folder holds their images. Beside no_mask/, mask/ is a class."""
    if not (word := _MASKS.fullmatch(plain(folder.name))):
        return False
    parent = Contents.of(folder.parent)
    others = [parent, *(Contents.of(other) for other in parent.folders if other != folder)]
    if any(word[1] in plain(other.path.name) for other in others[1:]):
        return False
    stems = {image.stem for image in Contents.of(folder).images}
    twins = [other for other in others if stems.intersection(image.stem for image in other.images)]
    return len(twins) == 1 or any(CONTAINER.fullmatch(other.path.name) for other in others[1:])


def _of_split(
    root: Path, trails: dict[str, Trail], level: int, splits: Splits
) -> tuple[str | None, dict[str, Trail], list[str]]:
    """With folders such as heron/train/ and heron/test/: the split, its images, and a line on each other split."""
    named = {trail: [*filter(split_kind, trail[: level - 1] + trail[level:])] for trail in set(trails.values())}
    folders = {trail: names[0] for trail, names in named.items() if names}
    kinds = {trail: split_kind(folders.get(trail, "train")) or "" for trail in named}
    counts = Counter(kinds[trail] for trail in trails.values())
    are_splits = any(map(is_split_name, folders.values())) or len(set(map(split_kind, folders.values()))) > 1
    if len(counts) == 1 or not are_splits or ALL_ROWS in preferences(splits):
        return None, trails, []
    if splits == TRAINING_SPLITS:
        raise ValueError(
            f"{root} holds splits, such as {Path(*min(trail for trail in kinds if kinds[trail] != 'train'))}. "
            f"Name one of {list(counts)} with split (--split), or 'all' to read every image."
        )
    split = choose_split(splits, counts, root)
    lines = [f"{count} image(s) of {root}: in the split {kind!r}" for kind, count in counts.items() if kind != split]
    return split, {image: trail for image, trail in trails.items() if kinds[trail] == split}, lines


def _other_level(counts: Counter[Trail]) -> str | None:
    """Most images lie in deeper folders, which recur or are the only ones to differ, as in station-1/heron/."""
    nested = [trail for trail in counts if len(trail) > 1]
    if 2 * sum(counts[trail] for trail in nested) <= counts.total():
        return None
    tops = {trail[0] for trail in counts}
    uses = Counter(name for _, name in {(one[0], name) for one in nested for name in one[1:]} if not split_kind(name))
    words = {name for name in uses if not re.search(r"\d", name) and not CONTAINER.fullmatch(name)}
    shared = {name for name in uses if uses[name] > 1}
    nested_tops = {trail[0] for trail in nested}
    if len(nested_tops) == 1 and (len(tops) == 1 or is_split_name(*nested_tops)):
        has_several = len({trail[-1] for trail in nested if not split_kind(trail[-1])}) > 1
        is_doubtful = has_several or bool(words and re.search(r"\d", min(nested_tops)))
    else:
        shares_one_of_several = bool(shared & words) and len(words) > len(tops)
        is_doubtful = (
            shares_one_of_several
            or len(shared & words) > 1
            or (_are_numbered(tops) and (bool(words) or len(shared) > 1))
        )
    example = max(nested, key=len)
    levels = ", ".join(f"folder{level} for {name}/" for level, name in enumerate(example[1:], start=2))
    advice = f"If they lie deeper, as in {Path(*example)}, give label_column (--label-column) {levels}."
    return advice if is_doubtful else None


def _other_labels(root: Path, counts: Counter[Trail], files: Sequence[Path]) -> str | None:
    """A list that does not name the folders. Beside real classes it may well hold only numbers or captions."""
    tops = {plain(trail[0]) for trail in counts}
    say_little = len(tops) == 1 or (_are_numbered(tops) and not min(tops).isdecimal())
    for file in filter(is_list, (file for file in files if len(tops) == 1 or file.parent == root)):
        try:
            table = open_list(file, Columns())
            columns = Columns().candidates("label", table.header)
            labels = {plain(cell_text(cell)) for column in columns for cell in table.cells(column)} - {""}
            is_captions = set(table.header) <= {"file_name", "text", "caption"}
        except ValueError:
            labels, is_captions = set(), False
        if tops.isdisjoint(labels) and not is_captions and (say_little or not all(map(str.isdecimal, labels))):
            return f"If {file} has the labels, pass that list, or its content as CSV."
    return None


def _no_class(root: Path, counts: Counter[Trail]) -> str | None:
    tops = sorted({trail[0] for trail in counts})
    if len(tops) == 1 and CONTAINER.fullmatch(tops[0]):
        return f"{tops[0]}/ is no class, so pass a CSV list of files and labels."
    odd = [f"{name}/" for name in tops if _NEVER_A_CLASS.fullmatch(plain(name)) or _holds_masks(root / name)]
    return f"Move away what is no class: {', '.join(odd)}." if odd else None


def _are_numbered(names: Collection[str]) -> bool:
    return len({re.sub(r"\d+", "", name) for name in names}) == 1
