"""Folders as downloads, labelling tools and file servers leave them."""

import os
import re

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from PIL import Image

from continual_prompts.data.folders import find_images
from continual_prompts.data.listing import EVALUATION_SPLITS, list_images, read_column
from continual_prompts.data.sources import load_images

from .listed import listed, write


@pytest.mark.parametrize("inside", ["", "images/", "birds/", "JPEGImages/2024/"])
@pytest.mark.parametrize("wrapper", ["", "download/", "archive/birds-v2/"])
def test_metadata_beside_the_images_is_read(wrapper, inside, tmp_path):
    text = f"file_name,label,site\n{inside}b.png,owl,wood\n{inside}a.png,heron,pond\n"
    write(tmp_path / wrapper, f"{inside}a.png", f"{inside}b.png", metadata_csv=text)
    assert listed(tmp_path) == [(f"{wrapper}{inside}b.png", "owl"), (f"{wrapper}{inside}a.png", "heron")]
    assert read_column(tmp_path, "site", "train", None) == ["wood", "pond"]


@pytest.mark.parametrize("files", ["a.png", "images/a.png", "train/a.png", "train_images/a.png test_images/b.png"])
def test_any_other_list_is_named(files, tmp_path):
    write(tmp_path, *files.split(), sample_submission_csv="", train_csv="")
    with pytest.raises(ValueError, match=r"Pass .*train\.csv"):
        list_images(tmp_path)


@pytest.mark.parametrize("classes", [["heron"], ["heron", "owl"]])
def test_class_folders_stay_classes_beside_a_list(classes, tmp_path, caplog):
    write(tmp_path, *(f"{name}/a.png" for name in classes), metadata_csv="file_name,text\nheron/a.png,A bird\n")
    assert list_images(tmp_path).labels == classes
    assert "metadata.csv: the folders give the classes" in caplog.text


@pytest.mark.parametrize("wrapper", ["", "dataset/", "archive/chest_xray/"])
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("Training", "valid"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainImages", "ValImages"),
        ("1 - training photos", "holdout-test"),
    ],
)
def test_a_folder_of_splits_needs_the_split(wrapper, train, test, tmp_path):
    write(tmp_path / wrapper, *(f"{split}/{name}/a.png" for split in (train, test) for name in ("heron", "owl")))
    for splits, folder in [(("train",), train), (EVALUATION_SPLITS, test)]:
        ending = r"\.$" if splits == EVALUATION_SPLITS else ", or name it"
        advice = f"holds splits.*such as {re.escape(str(tmp_path / wrapper / folder))}{ending}"
        with pytest.raises(ValueError, match=advice):
            list_images(tmp_path, splits)
    assert listed(tmp_path, ".", "train") == [(f"{wrapper}{train}/{name}/a.png", name) for name in ("heron", "owl")]
    assert "in the split" in list_images(tmp_path, "train").layout
    with pytest.raises(ValueError, match="There is no split 'extra'"):
        list_images(tmp_path, "extra")


@pytest.mark.parametrize(
    "folders",
    [
        "train/2024 test_tube/2024 car/2024",
        "freight_train/day passenger_train/day",
        "train test_tube",
        "train test other",
        "contest/a strain/a",
    ],
)
def test_classes_that_sound_like_splits(folders, tmp_path):
    write(tmp_path, *(f"{folder}/a.png" for folder in folders.split()))
    assert list_images(tmp_path).labels == sorted(folder.partition("/")[0] for folder in folders.split())


def test_roboflows_splits(tmp_path):
    for split in ("train", "valid"):
        write(tmp_path / split, "a.jpg", "b.jpg", _classes_csv="filename, owl, heron\na.jpg, 0, 1\nb.jpg, 1, 0\n")
    assert listed(tmp_path, ".", "val") == [("valid/a.jpg", "heron"), ("valid/b.jpg", "owl")]
    assert listed(tmp_path, "train") == [("train/a.jpg", "heron"), ("train/b.jpg", "owl")]


def test_a_contests_lists_are_its_splits(tmp_path):
    write(tmp_path, "train/a.jpg", "test/b.jpg", train_csv="id,label\na,owl\n", test_csv="id\nb\n")
    assert listed(tmp_path, ".", "train", image_folder=tmp_path / "train") == [("train/a.jpg", "owl")]


def test_a_sample_submission_has_no_labels(tmp_path, caplog):
    write(tmp_path, "train/a.jpg", "test/b.jpg", test_sample_submission_csv="file,label\ntest/b.jpg,0\n")
    with pytest.raises(ValueError, match="Pass one of them"):
        list_images(tmp_path)
    write(tmp_path, train_csv="file,label\ntrain/a.jpg,owl\n")
    for splits in ("test", EVALUATION_SPLITS):
        with pytest.raises(ValueError, match=r"no list of labels for the split 'test', only train\.csv"):
            list_images(tmp_path, splits)
    list_images(tmp_path / "test_sample_submission.csv")
    assert "placeholders" in caplog.text


@pytest.mark.parametrize(
    ("folders", "named"),
    [
        ("train/a train/b predict", "predict/, train/"),
        ("train/a train/b new", "train/"),
        ("images masks", "images/, masks/"),
        ("owl Unlabeled", "Unlabeled/"),
        ("owl/images owl/masks wren/images", "masks as images"),
        ("mask no_mask train", None),
        ("train/2024 car/2024", None),
    ],
)
def test_folders_that_are_seldom_classes(folders, named, tmp_path, caplog):
    list_images(write(tmp_path, *(f"{folder}/a.png" for folder in folders.split())))
    assert named in caplog.text if named else not caplog.text


def test_metadata_with_other_labels_than_the_folders(tmp_path):
    text = "file_name,label\nowl/a.png,{}\nwren/a.png,{}\n"
    for labels in (["0", "1"], ["Owl", "Wren"]):
        write(tmp_path, "owl/a.png", "wren/a.png", metadata_csv=text.format(*labels))
        assert list_images(tmp_path).labels == ["owl", "wren"]
    with pytest.raises(ValueError, match=r"metadata\.csv has labels such as 'day'.*Pass that list"):
        list_images(write(tmp_path, metadata_csv=text.format("night", "day")))


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize(("column", "label"), [("category", "heron"), ("label", "adult")])
def test_a_lone_class_with_metadata(form, column, label, tmp_path, caplog):
    metadata = write(tmp_path / "heron", "a.png") / f"metadata.{form}"
    frame = Dataset.from_dict({"file_name": ["a.png"], column: ["adult"]}).to_pandas()
    getattr(frame, f"to_{form}")(metadata, index=False)
    assert list_images(tmp_path).labels == [label]
    assert str(metadata) in caplog.text and "'heron'" in caplog.text


def test_a_sparse_deep_picture_gets_a_warning(tmp_path, caplog):
    levels = np.zeros((256, 256), np.uint16)
    levels[:5, :5] = 3000
    Image.fromarray(levels).save(tmp_path / "a.tif")
    load_images([(tmp_path / "a.tif", "cell")])
    assert "pixel_range = [0, 3000]" in caplog.text


def test_a_lone_folder_gets_a_warning(tmp_path, caplog):
    write(tmp_path, "download/birds/heron/a.png", "download/birds/owl/a.png")
    assert list_images(tmp_path).labels == ["download"] * 2
    assert "every image gets the class 'download'" in caplog.text
    assert f"pass {tmp_path / 'download/birds'}." in caplog.text


def test_a_split_that_is_asked_for_in_vain(tmp_path, caplog):
    write(tmp_path, "test/heron/a.png", "test/owl/a.png")
    list_images(tmp_path / "test", "test")
    assert not caplog.text
    list_images(tmp_path / "test", "train")
    assert "has no splits" in caplog.text


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs pipes and links")
def test_clutter_is_left_out_and_named(tmp_path, caplog):
    root = write(tmp_path / "photos", "heron/a.png", "owl/a.png", "#recycle/a.png", "owl/$RECYCLE.BIN/a.png")
    write(tmp_path, "outside.png", "elsewhere/b.png", "photos/recycled/a.png", "photos/owl/notes.txt")
    links = {"here": ".", "up": "..", "heron/up": "..", "owl/far": "../..", "owl/more": "../../elsewhere"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "heron/p.jpg")
    images = ["heron/a.png", "owl/a.png", "owl/more/b.png", "recycled/a.png"]
    assert listed(root) == [(image, image.partition("/")[0]) for image in images]
    clutter = ["#recycle", "owl/$RECYCLE.BIN", "here", "up", "heron/up", "owl/far", "heron/p.jpg", "owl/notes.txt"]
    left_out = [line.partition(": ")[0] for line in list_images(root).left_out]
    assert sorted(left_out) == sorted(str(root / name) for name in clutter)
    assert all(name in caplog.text for name in left_out)
    assert find_images(root) == [str(root / image) for image in images]
    assert find_images(root / "heron") == [str(root / "heron/a.png")]


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("photos.zip", "photos.zip", "is an archive. Unpack"),
        ("photos.tar.gz", "photos.tar.gz", "is an archive. Unpack"),
        ("train.zip", ".", r"train\.zip is an archive"),
        ("labels.xlsx", "labels.xlsx", "Save the sheet as CSV"),
        ("cells/a.czi", ".", r"such as .*a\.czi.*convert them"),
    ],
)
def test_what_cannot_be_read_is_named_as_such(file, data, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        list_images(write(tmp_path, file) / data)


@pytest.mark.parametrize("address", ["https://example.invalid/birds.zip", "hf://datasets/me/birds", "s3://bucket/a"])
def test_an_address_is_named_as_such(address):
    with pytest.raises(FileNotFoundError, match=f"{address} is an address"):
        list_images(address)


def rows(*labels):
    return Dataset.from_dict({"image": [label.encode() for label in labels], "label": list(labels)})


@pytest.mark.parametrize(
    "pattern", ["{}-0000{}-of-00002.parquet", "data/{}-0000{}-of-00002-1f.parquet", "{}/{}.parquet"]
)
def test_parquet_shards(pattern, tmp_path):
    root = write(tmp_path / "birds [2]", "README.md")
    for split, number, label in [("train", 1, "owl"), ("train", 0, "wren"), ("test", 0, "heron")]:
        (file := root / pattern.format(split, number)).parent.mkdir(exist_ok=True)
        rows(label).to_parquet(tmp_path / "part.parquet")
        (tmp_path / "part.parquet").rename(file)
    listing = list_images(root)
    assert [image.content for image in listing.sources] == [b"wren", b"owl"]
    assert listing.labels == ["wren", "owl"]
    assert listing.layout.startswith("2 Parquet file(s)") and listing.layout.endswith("of the split 'train'")
    assert list_images(root, EVALUATION_SPLITS).labels == ["heron"]


def test_a_lone_split_that_was_not_meant(tmp_path, caplog):
    rows("owl").to_parquet(tmp_path / "train-00000-of-00001.parquet")
    for data in (tmp_path, rows("owl").add_column("split", ["train"])):
        caplog.clear()
        assert list_images(data).labels == ["owl"] and not caplog.text
        assert list_images(data, EVALUATION_SPLITS).layout.endswith("of the split 'train'")
        assert "in place of a split 'test'" in caplog.text


def test_a_saved_data_set(tmp_path):
    DatasetDict(train=rows("owl"), validation=rows("wren")).save_to_disk(tmp_path)
    assert list_images(tmp_path).labels == list_images(tmp_path / "train", EVALUATION_SPLITS).labels == ["owl"]
    assert list_images(tmp_path, EVALUATION_SPLITS).labels == ["wren"]


def test_a_split_without_labels_is_named():
    test = rows("a", "b").remove_columns("label").add_column("label", [-1, -1])
    data = DatasetDict(train=rows("owl"), test=test.cast_column("label", ClassLabel(names=["owl"])))
    with pytest.raises(ValueError, match=r"The split 'test' has no labels at all.*--split"):
        list_images(data, EVALUATION_SPLITS)


def test_a_split_column_divides_a_data_set():
    data = rows("owl", "wren", "heron").add_column("split", ["test", "train", "test"])
    for form in (data, DatasetDict(train=data), data.to_pandas()):
        listing = list_images(form, EVALUATION_SPLITS)
        assert [image.content for image in listing.sources] == [b"owl", b"heron"]
        assert listing.labels == read_column(form, "label", EVALUATION_SPLITS, None) == ["owl", "heron"]
