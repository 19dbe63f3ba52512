"""Folders as downloads, labelling tools and file servers leave them."""

import io
import json
import os
import re
import tarfile

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, DatasetDict
from PIL import Image

from continual_prompts.data.loading import load_images
from continual_prompts.data.sources.folders import sources_in
from continual_prompts.data.sources.listing import list_images, read_column
from continual_prompts.data.sources.splits import EVALUATION_SPLITS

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


def test_only_no_label_is_a_class_beside_other_labels(tmp_path):
    assert set(list_images(numbered(tmp_path, "black_label red_label unsorted")).labels) == {"black_label", "red_label"}


def test_stations_that_share_one_class(tmp_path):
    with pytest.raises(ValueError, match="folder2"):
        list_images(numbered(tmp_path, "north/heron north/egret south/heron south/fox"))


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


def test_a_sample_submission_has_no_labels(tmp_path):
    write(tmp_path, "train/a.jpg", "test/b.jpg", test_sample_submission_csv="file,label\ntest/b.jpg,0\n")
    with pytest.raises(ValueError, match="Pass one of them"):
        list_images(tmp_path)
    write(tmp_path, train_csv="file,label\ntrain/a.jpg,owl\n")
    for splits in ("test", EVALUATION_SPLITS):
        with pytest.raises(ValueError, match=r"no list of labels for the split 'test', only train\.csv"):
            list_images(tmp_path, splits)
    with pytest.raises(ValueError, match="placeholders"):
        list_images(tmp_path / "test_sample_submission.csv")
    assert list_images(tmp_path / "test_sample_submission.csv", label_column="label").labels == ["0"]


def numbered(root, folders):
    """The same two file names in each folder."""
    return write(root, *(f"{folder}/{number}.png" for folder in folders.split() for number in range(2)))


@pytest.mark.parametrize(
    "folders",
    [
        "heron",
        "heron/pond",
        "heron heron/pond owl",
        "heron/pond heron/wood owl",
        "heron/pond owl/pond owl/wood",
        "heron/2023 heron/2024 owl/2023 owl/2024",
        "heron/train owl/train",
        "heron/unsorted owl",
        "n01/images n02/images",
        "0 1 2",
        "mask no_mask",
        "mask no_mask train",
        "gloves gowns masks",
        "no_label torn_label",
        "sorted unsorted",
        "invalid valid",
        "other photo sketch unknown",
    ],
)
def test_ordinary_class_folders(folders, tmp_path, caplog):
    expected = [(f"{folder}/{n}.png", folder.partition("/")[0]) for folder in folders.split() for n in range(2)]
    assert sorted(listed(numbered(tmp_path, folders))) == sorted(expected)
    assert not caplog.text


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("station-1/heron station-2/heron", "as in station-1.heron.*folder2 for heron/"),
        ("station-1/0 station-1/1 station-2/0 station-2/1", "folder2"),
        ("north/2024/heron north/2024/owl south/2024/heron south/2024/owl", "folder3 for heron/"),
        ("birds-v2/heron birds-v2/owl", "folder2"),
        ("week-12/heron", "folder2"),
        ("train/heron train/owl new", "folder2"),
        ("heron owl test", "no class: test/"),
        ("labelled unlabelled", "no class: labelled/"),
        ("img mask", "no class: img/, mask/"),
        ("scans ground_truth", "no class: ground_truth/"),
        ("images", "images/ is no class"),
    ],
)
def test_folders_that_may_be_no_classes(folders, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"{cause}.*--label-column\) folder1"):
        list_images(numbered(tmp_path, folders))
    assert set(list_images(tmp_path, label_column="folder1").labels) == {one.split("/")[0] for one in folders.split()}


def test_classes_in_a_deeper_level(tmp_path):
    write(
        tmp_path,
        "train/list.csv",
        "train/s1/heron/a.png",
        "train/s2/owl/b.png",
        "train/s2/no_label/c.png",
        "test/s1/owl/d.png",
    )
    expected = [("train/s1/heron/a.png", "heron"), ("train/s2/owl/b.png", "owl")]
    assert listed(tmp_path, "train", label_column="folder2") == expected
    assert listed(tmp_path, ".", "train", label_column="folder2") == expected


@pytest.mark.parametrize("wrapper", ["images/Images", "download/dataset"])
def test_classes_below_folders_that_say_nothing(wrapper, tmp_path):
    write(tmp_path / wrapper, "heron/a.png", "owl/a.png")
    assert listed(tmp_path) == [(f"{wrapper}/{name}/a.png", name) for name in ("heron", "owl")]


@pytest.mark.parametrize(
    "folder",
    [
        "no_label",
        "Unlabeled",
        "not labelled yet",
        "unlabelled_2024",
        "Unlabeled photos",
        "to-sort",
        "predict",
        "owl/masks",
    ],
)
def test_what_is_not_labelled_is_left_out_and_named(folder, tmp_path, caplog):
    write(tmp_path, "heron/a.png", "owl/images/b.png", f"{folder}/b.png")
    assert listed(tmp_path) == [("heron/a.png", "heron"), ("owl/images/b.png", "owl")]
    assert str(tmp_path / folder) in caplog.text
    assert list_images(tmp_path).left_out[0].startswith(f"{tmp_path / folder}: ")


@pytest.mark.parametrize("classes", [["heron"], ["heron", "owl"]])
@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("", "val"), ("x_train", "x_test")])
def test_splits_inside_the_classes(classes, train, test, tmp_path):
    write(tmp_path, *(f"{name}/{file}" for name in classes for file in (f"{train}/a.png", f"{test}/b.png")))
    with pytest.raises(ValueError, match=r"holds splits.*--split"):
        list_images(tmp_path)
    for splits, files in [("train", "a"), (EVALUATION_SPLITS, "b"), ("all", "ab")]:
        found = sorted((label, file[-5]) for file, label in listed(tmp_path, ".", splits))
        assert found == [(name, file) for name in classes for file in files]


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ("media/a.jpg deployments.csv media.csv observations.csv", "observations.csv"),
        ("images/a.jpg annotations.xml", "saved as CSV, such as .*annotations.xml"),
        ("images/a.jpg labels/a.txt", "images/ is no class, so pass a CSV list"),
        ("birds/a.jpg birds.xlsx", "birds.xlsx has the labels"),
        ("birds/a.jpg birds/train.csv", "train.csv has the labels"),
        ("part_1/a.jpg part_2/b.jpg lesions.csv", "lesions.csv has the labels"),
        ("no_label/a.jpg", "no_label is left out"),
    ],
)
def test_images_whose_labels_are_elsewhere(files, named, tmp_path):
    with pytest.raises(ValueError, match=named):
        list_images(write(tmp_path, *files.split()))


@pytest.mark.parametrize(
    ("classes", "labels"),
    [
        (["wren", "owl"], [1, 0]),
        (["wren", "owl"], ["1", 0.0]),
        (None, ["owl", "wren"]),
        (["wren", "owl"], [{"label": 1}, {"label": 0}]),
    ],
)
def test_fiftyones_export(classes, labels, tmp_path):
    text = json.dumps({"classes": classes, "labels": dict(zip("ab", labels, strict=True))})
    write(tmp_path, "data/a.jpg", "data/b.png", labels_json=text)
    assert listed(tmp_path) == listed(tmp_path, "labels.json") == [("data/a.jpg", "owl"), ("data/b.png", "wren")]


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


@pytest.mark.parametrize(("suffix", "form"), [("cls", "{}"), ("json", '{{"label": {}, "width": 8}}')])
def test_webdataset_shards(suffix, form, tmp_path):
    for name, label in [("train-000000", 3), ("train-000001", 7), ("test-000000", 5)]:
        write_tar(tmp_path / f"{name}.tar", {"a.jpg": name, "a.json": '{"cls": 0}', f"a.{suffix}": form.format(label)})
    listing = list_images(tmp_path)
    assert [image.content for image in listing.sources] == [b"train-000000", b"train-000001"]
    assert listing.labels == ["3", "7"]
    assert list_images(tmp_path, EVALUATION_SPLITS).labels == list_images(tmp_path / "test-000000.tar").labels == ["5"]
    with pytest.raises(ValueError, match="Unpack an archive"):
        list_images(write_tar(tmp_path / "photos.tar", {"owl/a.jpg": "", "wren/b.jpg": ""}))


def test_an_unpacked_webdataset_shard(tmp_path):
    write(tmp_path / "shard", "a.jpg", "b.png", a_cls="3\n", b_cls="7")
    assert listed(tmp_path) == listed(tmp_path, "shard") == [("shard/a.jpg", "3"), ("shard/b.png", "7")]


def test_metadata_with_other_labels_than_the_folders(tmp_path):
    text = "file_name,label\nowl/a.png,{}\nwren/a.png,{}\n"
    for labels in (["0", "1"], ["Owl", "Wren"]):
        write(tmp_path, "owl/a.png", "wren/a.png", metadata_csv=text.format(*labels))
        assert list_images(tmp_path).labels == ["owl", "wren"]
    with pytest.raises(ValueError, match=r"metadata\.csv has the labels, pass that list"):
        list_images(write(tmp_path, metadata_csv=text.format("night", "day")))


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize(("column", "label"), [("text", "heron"), ("label", "adult")])
def test_a_lone_class_with_metadata(form, column, label, tmp_path):
    metadata = write(tmp_path / "heron", "a.png") / f"metadata.{form}"
    frame = Dataset.from_dict({"file_name": ["a.png"], column: ["adult"]}).to_pandas()
    getattr(frame, f"to_{form}")(metadata, index=False)
    assert list_images(tmp_path).labels == [label]
    assert list_images(tmp_path, label_column="folder1").labels == ["heron"]


def test_a_sparse_deep_picture_gets_a_warning(tmp_path, caplog):
    levels = np.zeros((256, 256), np.uint16)
    levels[:5, :5] = 3000
    Image.fromarray(levels).save(tmp_path / "a.tif")
    load_images([(tmp_path / "a.tif", "cell")])
    assert "pixel_range = [0, 3000]" in caplog.text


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
    assert sources_in([root]) == [str(root / image) for image in images]
    assert sources_in([root / "heron"]) == [str(root / "heron/a.png")]


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("photos.zip", "photos.zip", "Unpack an archive"),
        ("photos.tar.gz", "photos.tar.gz", "Unpack an archive"),
        ("train.zip", ".", r"train\.zip is left out.*Unpack any archive"),
        ("labels.xlsx", "labels.xlsx", "save a spreadsheet as CSV"),
        ("cells/a.czi", ".", r"a\.czi is left out.*convert other formats"),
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
def test_parquet_shards(pattern, tmp_path, monkeypatch):
    root = write(tmp_path / "birds [2]", "README.md")
    for split, number, label in [("train", 1, "owl"), ("train", 0, "wren"), ("test", 0, "heron")]:
        (file := root / pattern.format(split, number)).parent.mkdir(exist_ok=True)
        rows(label).to_parquet(tmp_path / "part.parquet")
        (tmp_path / "part.parquet").rename(file)
    listing = list_images(root)
    assert [image.content for image in listing.sources] == [b"wren", b"owl"]
    assert listing.labels == ["wren", "owl"]
    assert listing.layout.startswith("2 Parquet file(s)") and listing.layout.endswith("of the split 'train'")
    monkeypatch.chdir(root)
    assert list_images(".", EVALUATION_SPLITS).labels == ["heron"]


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
