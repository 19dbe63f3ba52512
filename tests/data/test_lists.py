"""Lists of files and labels, as contests, labelling tools and spreadsheets export them."""

import csv
import io
import json
import random
from pathlib import Path

import pytest

from continual_prompts.benchmark.config import DataConfig
from continual_prompts.benchmark.splits import load_splits
from continual_prompts.data.images.inputs import UnreadableImageError
from continual_prompts.data.names import clean_name, refuse_lookalikes
from continual_prompts.data.sources.listing import list_images, read_column
from continual_prompts.data.sources.selection import Locator
from continual_prompts.data.sources.splits import EVALUATION_SPLITS, TRAINING_SPLITS
from continual_prompts.data.toml import read_toml

from .listed import listed, write

FILES = ["a b.jpg", "7.png"]
EXPECTED = [("a b.jpg", "owl"), ("7.png", "grey heron")]


def task(image, *answers):
    results = [[{"from_name": "choice", "type": "choices", "value": {"choices": answer}}] for answer in answers]
    cancelled = {"was_cancelled": True, "result": [{"from_name": "choice", "type": "choices", "value": {}}]}
    return {"id": 1, "data": {"image": image}, "annotations": [cancelled, *({"result": one} for one in results)]}


UPLOAD = "/data/upload/3/1a2b3c4d-a%20b.jpg"
LOCAL = "/data/local-files/?d=7.png"
EXPORTS = {
    "ids.csv": "id,label\na b,owl\n7,grey heron\n",
    "ids.jsonl": '{"image_id": "a b", "label": "owl"}\n{"image_id": 7, "label": "grey heron"}',
    "pandas.csv": ",filepaths,class\n0,a b.jpg,owl\n1,7.png,grey heron\n",
    "one-hot.csv": "filename, grey heron, owl, Unlabeled\na b.jpg, 0, 1, 0\n7.png, 1, 0, 0\n",
    "one-hot-ids.csv": "image,owl,grey heron,other\na b,1.0,0.0,0.0\n7,,TRUE,0.0\n",
    "headerless.txt": './a b.jpg owl\r\n\r\n7.png   "grey heron"\r\n',
    "headerless.csv": "a b.jpg;owl;\n7.png;grey heron;\n",
    "headerless.tsv": "a b.jpg\towl\n7.png\tgrey heron",
    "two-names.jsonl": '{"file": "a b.jpg", "label": "owl"}\n{"path": "7.png", "class": "grey heron"}',
    "studio.csv": f"annotator,choice,id,image\n1,owl,1,{UPLOAD}\n1,grey heron,2,http://localhost:8080{LOCAL}\n",
    "studio.json": json.dumps([task(UPLOAD, ["owl"], ["owl"]), task(LOCAL, ["grey heron"])]),
    "studio-min.json": json.dumps([{"image": UPLOAD, "choice": "owl"}, {"image": LOCAL, "choice": "grey heron"}]),
}


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "photos", *FILES)


def write_list(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8", newline="")
    return folder / name


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_is_read(name, root, caplog):
    assert listed(root, write_list(root, name, EXPORTS[name])) == EXPECTED
    apart = write_list(root.parent, name, EXPORTS[name])
    with pytest.raises(UnreadableImageError, match=f"None of the images.*Paths start at {root.parent}.*image_folder"):
        list_images(apart)
    assert listed(root, apart, image_folder=root) == EXPECTED
    assert not caplog.text


@pytest.mark.parametrize("imported", ["label", "category", "site"])
@pytest.mark.parametrize("question", ["choice", "species"])
def test_an_annotation_beats_what_was_imported(imported, question, root):
    tasks = [task("a b.jpg", ["owl"]), task("7.png", ["grey heron"])]
    for one in tasks:
        one["data"][imported] = "wren"
    file = write_list(root, "a.json", json.dumps(tasks).replace('"choice"', f'"{question}"'))
    assert listed(root, file) == EXPECTED
    assert list_images(file, label_column=imported).labels == ["wren"] * 2
    file = write_list(root, "a.csv", f"annotation_id,annotator,{imported},{question},image\n1,1,wren,owl,a b.jpg\n")
    with pytest.raises(ValueError, match=r"Label Studio's annotations.*--label-column"):
        list_images(file)
    assert listed(root, file, label_column=question) == EXPECTED[:1]


@pytest.mark.parametrize("name", ["target", "ID", "clip", "set"])
def test_roboflows_classes_may_have_any_name(name, root):
    file = write_list(root, "_classes.csv", f"filename, owl, {name}\na b.jpg, 1, 0\n7.png, 0, 1\n")
    assert listed(root, file) == [("a b.jpg", "owl"), ("7.png", name)]


def test_roboflows_only_class(root):
    assert list_images(write_list(root, "_classes.csv", "filename, owl\n7.png, 1\n")).labels == ["owl"]
    assert list_images(write_list(root, "_classes.csv", "filename,label\n7.png,1\n")).labels == ["1"]


def test_files_in_several_subfolders(tmp_path):
    files = ["photos/part 1/a.jpg", "photos/part 2/b.jpg"]
    write(tmp_path, *files, "small/b.jpg", list_csv="id,label\na,owl\nb.jpg,owl\n")
    with pytest.raises(UnreadableImageError, match=f"Paths start at {tmp_path}.*image_folder"):
        list_images(tmp_path / "list.csv")
    assert listed(tmp_path, "list.csv", image_folder=tmp_path / "photos") == [(file, "owl") for file in files]
    with pytest.raises(ValueError, match=r"b\.jpg may be .*part 2.* or .*small"):
        list_images(tmp_path / "list.csv", image_folder=tmp_path)


@pytest.mark.parametrize("folder", ["", "upload", "upload/3"])
def test_label_studios_media_folder(folder, tmp_path):
    files = ["upload/3/1a2b3c4d-a.jpg", "upload/3/5e6f7a8b-a.jpg"]
    write(tmp_path, *files, "originals/a.jpg", list_csv=f"image,choice\n/data/{files[0]},owl\n/data/{files[1]},owl\n")
    assert listed(tmp_path, "list.csv", image_folder=tmp_path / folder) == [(file, "owl") for file in files]
    with pytest.raises(ValueError, match=r"were both called a\.jpg"):
        list_images(tmp_path / "list.csv", image_folder=tmp_path / "originals")


def test_inaturalists_addresses(root):
    text = "id,url,image_url,scientific_name\n7,https://example.invalid/7,https://example.invalid/medium.jpg,Ardea\n"
    file = write_list(root, "observations.csv", text)
    with pytest.raises(UnreadableImageError, match=r"https://example\.invalid/medium\.jpg is an address.*image_column"):
        list_images(file, label_column="scientific_name")
    assert listed(root, file, image_column="id", label_column="scientific_name") == [("7.png", "Ardea")]


def test_a_cell_on_the_hub_is_fetched_once(root, hub):
    hub.commit("me/listed-photos", {"a.jpg": b"an owl"})
    text = f"file,label\nhf://me/listed-photos/a.jpg,owl\ns3://b/a.jpg,owl\n{(root / 'a b.jpg').as_uri()},owl\n.,owl\n"
    sources = list_images(write_list(root, "a.csv", text)).sources
    assert Path(sources[0]).read_bytes() == Path(sources[0]).read_bytes() == b"an owl"
    assert hub.downloaded.count("a.jpg") == 1
    assert Path(sources[2]) == root / "a b.jpg"
    for row, message in [(1, r"s3://b/a\.jpg is an address"), (3, "it is a folder, a pipe")]:
        with pytest.raises(UnreadableImageError, match=message):
            sources[row]


def labelled(root, *labels, **options):
    text = "file,label\n" + "".join(f'{number}.png,"{label}"\n' for number, label in enumerate(labels, start=7))
    return list_images(write_list(root, "a.csv", text), **options).labels


@pytest.mark.parametrize(
    "cell", ["", "[]", "NA", "N/A", "nan", "NaN", "<NA>", "null", "-1", "-1.0", "#N/A", "?", "unlabeled"]
)
def test_a_cell_that_is_no_label(cell, root):
    with pytest.raises(ValueError, match=r"line 4 needs one label.*1 of 3 rows"):
        labelled(root, "0", "1", cell)


@pytest.mark.parametrize("labels", [["-1", "0", "1"], ["NA", "EU"]])
def test_a_chosen_column_may_have_such_classes(labels, root):
    with pytest.raises(ValueError, match=r"If that is a class.*name it with label_column"):
        labelled(root, *labels)
    assert labelled(root, *labels, label_column="label") == labels
    file = write_list(root, "b.csv", f"file,species\n7.png,{labels[0]}\n")
    with pytest.raises(ValueError, match="the column is called 'label'"):
        list_images(file, label_column="species")
    with pytest.raises(ValueError, match="needs one label"):
        labelled(root, *labels, "", label_column="label")


@pytest.mark.parametrize("cell", ["owl|wren", "owl; wren", "wren,owl", "['a', 'b']", '{""choices"": [""a"", ""b""]}'])
def test_a_cell_with_several_labels(cell, root):
    with pytest.raises(ValueError, match="line 4 has several labels"):
        labelled(root, "owl", "wren", cell)


@pytest.mark.parametrize(
    "labels", [["tench, Tinca tinca", "barn owl", "owl", "none", "Na"], ["-1", "1"], ["-2", "-1", "0"], ["2.0", "3.0"]]
)
def test_classes_that_resemble_those(labels, root, caplog):
    assert labelled(root, *labels) == labels
    assert not caplog.text


@pytest.mark.parametrize(
    "labels",
    [["a", "b", "a b"], ["Mass|Nodule", "Edema"], ["16 0", "5"], ["cat,dog", "cat,bird"], ["['cat']"], ["0.53", "1"]],
)
def test_a_cell_that_may_be_no_single_class(labels, root):
    with pytest.raises(ValueError, match=r"may be several labels or a measurement.*--label-column"):
        labelled(root, *labels)
    assert labelled(root, *labels, label_column="label") == labels


@pytest.mark.parametrize("names", ["grey heron\nwren\nowl\n", "2 owl\r\n0 grey heron\r\n"])
@pytest.mark.parametrize("file", ["labels.txt", "classes.txt"])
def test_numbers_get_the_names_beside_the_list(file, names, root):
    write(root, train_txt="a b.jpg 2\n7.png 0\n")
    write_list(root, file, names)
    assert listed(root, "train.txt") == listed(root, ".", "train") == EXPECTED
    assert list_images(root / "train.txt", label_column="label").labels == ["2", "0"]


@pytest.mark.parametrize(
    ("first", "names"),
    [(0, "heron\nowl"), (0, "wren\nowl\nwren"), (0, "# names\nheron\nowl"), (0, "a 1\nb 2\nc 3"), (1, "a\nb\nc")],
)
def test_names_that_may_be_shifted_are_refused(first, names, root):
    write(root, train_txt=f"a b.jpg 2\n7.png {first}\n", labels_txt=names)
    with pytest.raises(ValueError, match="does not tell for certain which name"):
        list_images(root / "train.txt")


@pytest.mark.parametrize("column", ["RelativePath", "station"])
def test_a_path_in_two_columns(column, tmp_path):
    text = f"RootFolder,File,{column},label\nsurvey,1.jpg,s1\\may,owl\nsurvey,1.jpg,s2,wren\nsurvey,1.jpg,,heron\n"
    expected = [("s1/may/1.jpg", "owl"), ("s2/1.jpg", "wren"), ("1.jpg", "heron")]
    write(tmp_path, "s1/may/1.jpg", "s2/1.jpg", *["1.jpg"] * (column == "RelativePath"), a_csv=text)
    assert listed(tmp_path, "a.csv") == expected


@pytest.mark.parametrize("cells", ["is_valid False True", "isTest 0 1", "is_training_img yes no"])
def test_a_split_as_true_or_false(cells, root):
    text = "file,label,{}\na b.jpg,owl,{}\n7.png,grey heron,{}\n".format(*cells.split())
    file = write_list(root, "a.csv", text)
    assert listed(root, file) == EXPECTED[:1]
    assert listed(root, file, EVALUATION_SPLITS) == EXPECTED[1:]
    assert listed(root, file, "all") == EXPECTED


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.toml"])
def test_deeply_nested_brackets(name, tmp_path):
    file = write_list(tmp_path, name, "a = " * (name == "a.toml") + "[" * 200_000 + "]" * 200_000)
    with pytest.raises(ValueError, match="nested too deeply"):
        (read_toml if name == "a.toml" else list_images)(str(file))


def test_a_long_list_of_missing_files_is_refused_from_a_sample(tmp_path, monkeypatch):
    asked = []
    locate = Locator.locate
    monkeypatch.setattr(Locator, "locate", lambda self, cell: asked.append(cell) or locate(self, cell))
    write(tmp_path, a_csv="file,label\n" + "".join(f"{number}.jpg,owl\n" for number in range(20_000)))
    with pytest.raises(UnreadableImageError, match="None of the images"):
        list_images(tmp_path / "a.csv")
    assert len(asked) <= 2000


def test_a_column_of_one_class_beside_one_of_many(root, caplog):
    file = write_list(root, "a.csv", "file,class,species\na b.jpg,Aves,owl\n7.png,Aves,grey heron\n")
    assert listed(root, file, label_column="species") == EXPECTED
    assert not caplog.text
    with pytest.raises(ValueError, match=r"'species' has 2 values.*--label-column"):
        list_images(file)
    assert list_images(file, label_column="class").labels == ["Aves"] * 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "file,owl,wren\n7.png,1,1\n", "line 2 has several labels"),
        ("a.csv", "file,owl,wren,Unlabeled\n7.png,0,0,1\n", "line 2 has no label"),
        ("a.csv", "file,owl,wren\n7.png,0,1\n8.png,0,1\n9.png,l,0\n", "line 4 needs 0 or 1 for 'owl'"),
        ("a.csv", "file,species,blurred,dark\n7.png,owl,0,1\n", r"one of \['species'\], name it with label_column"),
        ("a.csv", "file,width\n7.png,640\n", "which column.*--label-column"),
        ("a.txt", "7.png owl train\n", "line 1 has 'owl train' after the file"),
        ("a.txt", "7.png\t0\towl\n", "line 1 has .* after the file"),
        ("a.txt", "7.png a.png\n", "second column .* holds files"),
        ("a.csv", "7.png,train\n8.png,test\n", "second column .* holds splits"),
        (
            "a.json",
            json.dumps([task(LOCAL, ["owl"])]).replace("choices", "taxonomy"),
            "of the type choices",
        ),
        ("a.csv", "file_name,text\n7.png,An owl at night\n", "which column.*--label-column"),
        ("a.csv", 'file,label,note\n7.png,owl,"dark\na b.jpg,wren,\n', "line 2 opens a quote"),
        ("a.csv", "file,label\nA B.JPG,owl\n", r"A B\.JPG: No such file.*Check their spelling"),
        ("a.csv", "file,label\nwren.jpg,owl\n", "Paths start at .*--image-folder"),
        ("a.csv", "file,label\n,owl\n", "line 2 names no file"),
        ("a.csv", "id,label\nlive,owl\n", r"may be .*live\.heic or .*live\.mov"),
        ("a.txt", "7.png 0\na b.jpg\n", "line 2 must be a file and one label"),
        ("a.txt", "7.png 0 1 0\n", "needs a header"),
        ("a.json", json.dumps([task(LOCAL, ["owl"], ["wren"])]), r"item 1 needs one label.*'owl', 'wren'"),
        ("a.json", json.dumps([task(LOCAL, ["owl"]), task(UPLOAD)]), "item 2 needs one label"),
        ("a.json", '{"images": [], "annotations": []}', "COCO"),
        ("a.json", "{}\n{}\n", r"end its name in \.jsonl"),
    ],
)
def test_an_ambiguous_export_names_the_way_out(name, text, message, root):
    write(root, "live.heic", "live.mov")
    with pytest.raises(ValueError, match=message):
        list_images(write_list(root, name, text))


@pytest.mark.parametrize("column", ["split", "Set", "data set"])
def test_a_split_column(column, root, caplog):
    text = f"file,label,{column}\na b.jpg,owl,\uff34raining\n7.png,grey heron,valid\n8.png,-1,test\n"
    file = write_list(write(root, "8.png"), "all.csv", text)
    assert listed(root, file, "train") == EXPECTED[:1]
    assert listed(root, file, "val") == EXPECTED[1:]
    assert not caplog.text
    listing = list_images(file)
    assert listing.layout.endswith("the column 'file' and labels in the column 'label', of the split 'train'")
    assert listing.left_out == [f"1 row(s) of {file}: in the split {name!r}" for name in ("validation", "test")]
    assert listing.left_out[0] in caplog.text
    with pytest.raises(ValueError, match="The split 'test' has no labels"):
        list_images(file, EVALUATION_SPLITS)
    with pytest.raises(ValueError, match="There is no split 'extra'"):
        list_images(file, "extra")


def test_a_vague_split_column_may_hold_other_values(root, caplog):
    text = "file,label,Usage\na b.jpg,owl,Training\n7.png,grey heron,PublicTest\n8.png,owl,holdout\n"
    file = write_list(root, "a.csv", text)
    assert listed(root, file) == EXPECTED[:1]
    assert listed(root, file, "PublicTest") == EXPECTED[1:]
    assert "'holdout'" in caplog.text and "--split" not in caplog.text


def test_the_label_column_divides_nothing(root):
    file = write_list(root, "a.csv", "file,set,site\na b.jpg,train,wood\n7.png,test,pond\n")
    assert list_images(file, label_column="set").labels == ["train", "test"]
    assert read_column(file, "site", TRAINING_SPLITS, None, label_column="set") == ["wood", "pond"]
    assert read_column(file, "set", TRAINING_SPLITS, None) == ["train"]


@pytest.mark.parametrize("split", ["trian", ""])
def test_a_mistyped_split_is_named(split, root, caplog):
    file = write_list(root, "a.csv", f"file,label,split\na b.jpg,owl,train\n7.png,owl,{split}\n")
    with pytest.raises(ValueError, match=f"line 3 has the split '{split}'.*--split"):
        list_images(file)
    assert listed(root, file, "train") == EXPECTED[:1]
    assert f"in the split '{split}'" in caplog.text


def test_an_accent_may_be_written_either_way(root):
    write(root, "Mo\u0308we.png")
    (image,) = list_images(write_list(root, "a.csv", "file,label\nM\u00f6we.png,gull\n")).sources
    assert Path(image).is_file()


@pytest.mark.parametrize("cells", ["split test test", "split 0 1", "set train castle", "set train train"])
def test_a_column_that_divides_nothing(cells, root):
    text = "file,label,{}\na b.jpg,owl,{}\n7.png,grey heron,{}\n".format(*cells.split())
    assert listed(root, write_list(root, "a.csv", text)) == EXPECTED


def test_a_benchmark_follows_a_split_column(tmp_path):
    from .. import tiny

    tiny.write_folder(tmp_path / "photos", ["owl"], 3)
    text = "id,label,split,year\n0,owl,train,2023\n1,owl,test,2024\n2,owl,train,2024\n"
    options = {"name": "owls", "image_folder": str(tmp_path / "photos/owl"), "task_column": "year"}
    data = DataConfig(source=str(write_list(tmp_path, "all.csv", text)), **options)
    assert [split.task_values for split in load_splits(data)] == [["2023", "2024"], ["2024"]]
    write_list(tmp_path, "all.csv", text.replace("2023", ""))
    with pytest.raises(ValueError, match=r"1 image.* no 'year'"):
        load_splits(data)


def random_rows(rng):
    """Rows with repeats, and with awkward characters in their files, labels and sites."""
    letters = ["a", "é", "鳥", " b", ",c", ";d", "'", '"', "#", "%20", ".e", "=f"]

    def text(start):
        return start + "".join(rng.choices(letters, k=rng.randrange(4)))

    classes = [text(f"class{number}") for number in range(rng.randint(1, 4))]
    rows = [
        {
            "file": f"{rng.choice(['', 'sub/'])}{text(f'n{number}')}.jpg",
            "label": rng.choice(classes),
            "site": rng.choice(["", "NA", text("site")]),
            "split": split,
        }
        for number, split in enumerate(["train", "test", *rng.choices(["train", "test"], k=rng.randrange(9))])
    ]
    return rng.sample(rows * 2, len(rows) + 1) + rows


def random_text(rng, rows):
    """The rows as one of many programs would write them, and a file name for that."""
    header = {"file": rng.choice(["File Name", "image", "PATH"]), "label": rng.choice(["Label", "class_name"])}
    order = rng.sample(list(rows[0]), 4)
    names = [header.get(key, key) for key in order]
    slash = rng.choice("/\\")
    cells = [[row[key].replace("/", slash) for key in order] for row in rows]
    records = [dict(zip(names, row, strict=True)) for row in cells]
    newline = rng.choice(["\n", "\r\n"])
    form = rng.choice(["csv", "csv", "csv", "jsonl", "json"])
    if form == "csv":
        file = io.StringIO()
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(file, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator=newline)
        writer.writerows([*rng.choice([[], [["Birds", "2024"], []]]), names])
        for row in cells:
            writer.writerows([row, *rng.choice([[], [], [[""] * 4], [names]])])
        text = file.getvalue()
    elif form == "jsonl":
        text = newline.join(json.dumps(record, ensure_ascii=rng.random() < 0.5) for record in records)
    else:
        text = json.dumps(records, indent=rng.choice([None, 2]))
    return f"list.{form}", rng.choice(["", "\ufeff"]) + text


@pytest.mark.parametrize("seed", range(4))
def test_any_list_gives_its_rows_once_and_in_order(seed, tmp_path):
    rng = random.Random(seed)
    for _ in range(40):
        rows = random_rows(rng)
        write(tmp_path, *(row["file"] for row in rows))
        file = write_list(tmp_path, *random_text(rng, rows))
        for splits, kept in [(TRAINING_SPLITS, "train"), ("test", "test"), ("all", "train test")]:
            expected = {row["file"]: row for row in rows if row["split"] in kept.split()}.values()
            column = "class_name" if "class_name" in file.read_text(encoding="utf-8") else "label"
            found = listed(tmp_path, file, splits, label_column=column)
            assert found == [(row["file"], row["label"]) for row in expected]
            assert read_column(file, "site", splits, None) == [row["site"] for row in expected]


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_list_is_read_or_named(seed, tmp_path):
    rng = random.Random(seed)
    for _ in range(100):
        rows = random_rows(rng)
        write(tmp_path, rows[0]["file"])
        name, text = random_text(rng, rows)
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text) + 1)
            text = (
                text[:start] + rng.choice(['"', ",", "\n", "\0", "{", "", "x" * 300]) + text[start + rng.randrange(9) :]
            )
        file = write_list(tmp_path, name, text)
        try:
            listing = list_images(file, "all")
        except ValueError as error:
            assert str(tmp_path) in str(error)
        else:
            assert len(listing.sources) == len(listing.labels) == len(set(listing.sources))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nepochs =\u00a04\n", r"line 2.*epochs =\\N\{no-break space\}4"),
        ("\u200bepochs = 4", "zero width space"),
        ("base = \u201cvit\u201d", "left double quotation mark"),
        ("base = 'vit\u2019", "right single quotation mark"),
        ("learning_rate = 1e\u22123", "minus sign"),
    ],
)
def test_an_odd_character_in_the_settings_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"(?i){message}"):
        read_toml(str(write_list(tmp_path, "settings.toml", text)))


@pytest.mark.parametrize("name", ["\u200b", "\u2060 \u200d", "\u3164", "\u2800", "\ufe0f"])
def test_a_name_must_be_visible(name):
    with pytest.raises(ValueError, match="only invisible"):
        clean_name(name)
    assert clean_name(f"\u2764{name}") == f"\u2764{name}"


def test_a_model_keeps_the_lookalikes_that_it_has():
    refuse_lookalikes(["heron", "heron.", ".", ","], known=["heron", "heron."])
    with pytest.raises(ValueError, match="'Heron' and 'heron'"):
        refuse_lookalikes(["Heron"], known=["heron", "heron."])


def test_a_list_of_ids_and_words_needs_only_its_images_folder(tmp_path):
    (tmp_path / "train").mkdir()
    for name in ("a", "b"):
        (tmp_path / "train" / f"{name}.jpg").touch()
    (tmp_path / "labels.csv").write_text("id,breed\na,shih-tzu\nb,border_collie\n")
    assert list_images(tmp_path / "labels.csv", image_folder=tmp_path / "train").labels == ["shih-tzu", "border_collie"]
