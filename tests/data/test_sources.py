"""Labelled data, as people really keep it."""

import json
import shutil
import unicodedata
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict
from PIL import Image

from continual_prompts import load_images
from continual_prompts.data.images.inputs import UnreadableImageError

from .. import tiny

NAMES = ["Möwe", "test_tube", "train"]
ROWS = [(f"{name}/{index}.png", name) for name in NAMES for index in range(2)]
CLEAN = "file,label\n" + "".join(f"{file},{label}\n" for file, label in ROWS)


@pytest.fixture
def root(tmp_path):
    return tiny.write_folder(tmp_path / "photos [2]", NAMES, 2)


def content(data, **options):
    images = load_images(data, **options)
    return images.class_names, images.labels, images.digest


EXPECTED = content(tiny.dataset(NAMES, 2))


def test_a_folder_with_clutter(root):
    for clutter in (".DS_Store", "train/Thumbs.db", "train/._0.png", ".git/a.png", "__MACOSX/a.png", "train/notes.txt"):
        (root / clutter).parent.mkdir(exist_ok=True)
        (root / clutter).write_text("not an image")
    (root / "empty").mkdir()
    (root / "train" / "2024").mkdir()
    (root / "train" / "1.png").rename(root / "train" / "2024" / "test_1.PNG")
    (root / "train" / "loop").symlink_to(root / "train")
    (root / "Möwe").rename(root / unicodedata.normalize("NFD", "Möwe"))
    assert content(root) == EXPECTED
    assert EXPECTED[0] == NAMES


@pytest.mark.parametrize("name", ["heron", "train"])
def test_a_folder_of_one_class_keeps_its_label(name, tmp_path):
    assert load_images(tiny.write_folder(tmp_path, [name])).class_names == [name]


@pytest.mark.parametrize(
    "folders",
    [
        "train/a train/b test/a",
        "Train val",
        "train/a",
        "train/a test/a extras",
        "train/a eval/a",
        "training_set test_set",
    ],
)
def test_splits_are_not_classes(folders, tmp_path):
    (tmp_path / "annotations").mkdir()
    with pytest.raises(ValueError, match="holds splits"):
        load_images(tiny.write_folder(tmp_path, folders.split(), 1))


def test_an_image_outside_the_class_folders_is_named(root):
    shutil.copy(root / "train" / "0.png", root / "stray.png")
    with pytest.raises(ValueError, match=r"stray\.png has no class"):
        load_images(root)


@pytest.mark.parametrize(
    "other", ["blue jay", "BlueJay", "Blue\u200b Jay", "\uff22lue Jay", "Blue Jay.", "Blue Jay\ufe0f"]
)
def test_lookalike_names_are_refused_within_and_across_tasks(other):
    with pytest.raises(ValueError, match="differ only in case"):
        load_images(tiny.dataset(["Blue Jay", other], 1))
    with pytest.raises(ValueError, match="differ only in case"):
        tiny.teach(tiny.make_model("simplecil"), [["Blue Jay"], [other]])


def test_names_that_differ_invisibly_are_one_class():
    names = ["Grey Möwe", " Grey  Möwe", "Grey\u00a0Mo\u0308we "]
    assert load_images(tiny.dataset(names, 1)).class_names == ["Grey Möwe"]


def test_unreadable_images_are_named_or_skipped(root, caplog):
    (root / "train" / "bad.jpg").write_text("oops")
    (root / "zebra").mkdir()
    (root / "zebra" / "empty.png").touch()
    with pytest.raises(UnreadableImageError, match=r"bad\.jpg.*empty\.png.*skip_unreadable"):
        load_images(root)
    assert content(root, skip_unreadable=True) == EXPECTED
    assert "bad.jpg" in caplog.text


SPREADSHEETS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("/", "\\").replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "empty rows": "\n,\n" + CLEAN.replace("\n", "\n,\n\n"),
    "header case": CLEAN.replace("file,label", "File Name,LABEL"),
    "title": "sep=;\nMy photos, spring\n" + CLEAN.replace(",", ";"),
    "spaces and quotes": "".join(f'"{file}", "{label} " \n' for file, label in [("file", "label"), *ROWS]),
    "more columns": "".join(f"7,{label},,{file},\n" for file, label in [("file", "label"), *ROWS]),
    "joined twice": CLEAN + CLEAN,
}


@pytest.mark.parametrize("form", SPREADSHEETS)
def test_a_list_as_a_spreadsheet_saves_it(form, root):
    (root / "list.CSV").write_bytes(SPREADSHEETS[form].encode())
    assert content(root / "list.CSV") == EXPECTED


def test_json_lines(root):
    lines = [json.dumps({"Path": file.replace("/", "\\"), "class": label}) for file, label in ROWS]
    (root / "list.jsonl").write_text("\ufeff" + "\r\n\r\n".join(lines))
    assert content(root / "list.jsonl") == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", b"train/0.png,train,2024\n", "needs a header"),
        ("a.csv", b"file,label\ntrain/0.png,#N/A\n", "line 2 needs one label"),
        ("a.csv", b"file,label\ntrain/0.png,3\ntrain/1.png,3.0\n", "'3' and '3.0' differ only"),
        ("a.csv", b"file,label\n", "no labelled images"),
        ("a.csv", b"file,label,class\ntrain/0.png,a,b\n", "which column"),
        ("a.csv", b"file,label\ntrain/0.png,\n", "line 2 needs one label"),
        ("a.csv", b"file,label\ntrain/0.png,heron, grey\n", "line 2 has more cells"),
        ("a.csv", b'file,label\ntrain/0.png,"a\ntrain/1.png,b\n', "line 3 has a line break"),
        ("a.csv", b"file,label\ntrain/0.png,a\ntrain/0.png,b\n", "line 3 labels"),
        ("a.csv", b"file,label\nC:\\photos\\0.png,a\n", "C:/photos/0.png: No such file"),
        ("a.jsonl", b'{"file": "train/0.png", "label": ["a"]}', "line 1 needs one label"),
        ("a.jsonl", b'\n{"file": ', "line 2 is not JSON"),
        ("a.parquet", b"text", "as Parquet"),
        ("a.xlsx", b"text", "not a folder per class"),
    ],
)
def test_an_ambiguous_list_names_the_cause(name, text, message, root):
    (root / name).write_bytes(text)
    with pytest.raises(ValueError, match=message):
        load_images(root / name)


def test_data_sets_and_parquet(root, tmp_path):
    data = tiny.dataset(NAMES, 2)
    cifar = data.cast_column("label", ClassLabel(names=["unused", *NAMES]))
    cifar = cifar.rename_columns({"image": "img", "label": "fine_label"}).add_column("coarse_label", [0] * 6)
    cifar.to_parquet(tmp_path / "a.parquet")
    paths = Dataset.from_dict({"file": [str(root / file) for file, _ in ROWS], "label": data["label"][:]})
    archive = shutil.make_archive(tmp_path / "archive", "zip", root)
    zipped = Dataset.from_dict({"file": [f"zip://{file}::{archive}" for file, _ in ROWS], "label": data["label"][:]})
    for source in (
        cifar.with_format("torch"),
        (tmp_path / "a.parquet").rename(root / "a.parquet"),
        DatasetDict(test=tiny.dataset(["other"]), train=data),
        paths,
        paths.map(lambda row: {"file": row["file"].replace("/", "\\")}),
        zipped.cast_column("file", datasets.Image()),
        paths.cast_column("file", datasets.Image()),
        data.select([5, 4, 3, 2, 1, 0]).select([5, 4, 3, 2, 1, 0]),
    ):
        assert content(source) == EXPECTED
    renamed = data.rename_columns({"image": "scan", "label": "species"})
    assert content(renamed) == EXPECTED
    ambiguous = renamed.add_column("habitat", ["marsh", "wood"] * 3)
    assert content(ambiguous, label_column="species") == EXPECTED
    with pytest.raises(ValueError, match="label_column"):
        load_images(ambiguous)


def test_the_order_of_classes():
    data = tiny.dataset(["x"], 3).remove_columns("label")
    assert load_images(data.add_column("label", [10, 9, 10])).class_names == ["9", "10"]
    numbered = data.add_column("label", [2, 0, 2]).cast_column("label", ClassLabel(names=["z", "y", "x"]))
    assert load_images(numbered).class_names == ["z", "x"]
    with pytest.raises(ValueError, match="Row 1 of the data set needs one label"):
        load_images(data.add_column("label", [0, -1, 0]).cast_column("label", ClassLabel(names=["z"])))


def test_a_hub_name_is_loaded_and_a_mistyped_path_is_not(root, monkeypatch):
    asked, splits = [], DatasetDict(train=tiny.dataset(NAMES, 2), test=tiny.dataset(["other"]))
    monkeypatch.setattr(datasets, "load_dataset", lambda name: asked.append(name) or splits)
    monkeypatch.chdir(root)
    assert content("me/birds") == EXPECTED
    assert load_images("me/birds", split="test").class_names == ["other"]
    for typo in ("train/sprnig", "sprnig", "lists/a.csv"):
        with pytest.raises(FileNotFoundError, match="no file or folder"):
            load_images(typo)
    assert asked == ["me/birds"] * 2


def test_a_list_of_pairs(root):
    forms = [str, Path, Image.open, lambda path: np.asarray(Image.open(path)), Path.read_bytes, str]
    pairs = [(form(root / file), label) for form, (file, label) in zip(forms, ROWS, strict=True)]
    assert content(pairs) == EXPECTED
    with pytest.raises(TypeError, match="Item 1 of the data must be a pair"):
        load_images([pairs[0], "a.png"])


class Photos(torch.utils.data.Dataset):
    """As torchvision's are."""

    classes = ("unused", *NAMES)

    def __init__(self, root, transform):
        self.root = root
        self.transform = transform

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        file, label = ROWS[index]
        return self.transform(Image.open(self.root / file)), torch.tensor(self.classes.index(label))


def test_a_torch_dataset_of_pairs(root):
    def as_tensor(image):
        return torch.tensor(np.array(image)).permute(2, 0, 1)

    halves = [torch.utils.data.Subset(Photos(root, as_tensor), rows) for rows in (range(3), range(3, 6))]
    assert content(Photos(root, lambda image: image)) == content(halves[0] + halves[1]) == EXPECTED
    with pytest.raises(ValueError, match="Take away its transform"):
        load_images(Photos(root, lambda image: as_tensor(image) / 255))
    with pytest.raises(TypeError, match="not DataLoader"):
        load_images(torch.utils.data.DataLoader(halves[0]))


@pytest.mark.parametrize("classes", [(), ["heron", "owl"], ["owl", "heron"]])
def test_class_to_idx_names_the_labels(classes, root):
    class Pairs(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return root / ROWS[index][0], index

    pairs = Pairs()
    pairs.classes = classes
    pairs.class_to_idx = {"heron": 1, "owl": 0}
    assert load_images(pairs).labels == ["owl", "heron"]


def test_a_data_frame(root):
    frame = pd.DataFrame(ROWS, columns=["file", "label"], index=range(10, 16))
    assert content(frame.astype({"label": "category"}), image_folder=root) == EXPECTED
    for form in (Path, Image.open, Path.read_bytes):
        assert content(frame.assign(file=[form(root / file) for file, _ in ROWS])) == EXPECTED
    assert content(tiny.dataset(NAMES, 2).to_pandas()) == EXPECTED
    with pytest.raises(ValueError, match="Row 12 of the DataFrame needs one label"):
        load_images(frame.assign(label=[0, 1, None, 1, 1, 1]), image_folder=root)
