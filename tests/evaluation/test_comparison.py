"""Two models on the same images."""

import json

import pytest

from continual_prompts import compare, write_comparison_page
from continual_prompts.cli import main

from ..tiny import dataset, make_base, make_model, pictures, save_base, trainer_for, write_folder

HOSTILE = "<b>=dog"


def taught(labels, **settings):
    """`labels` gives the pictures of each class."""
    model = make_model("lora", lora_rank=0, **settings)
    trainer_for(model).train_task([(image, label) for label, name in labels.items() for image in pictures(name)])
    return model


@pytest.fixture(scope="module")
def models():
    """The second, on another base and size, has a further class and mixes two up."""
    second = {"ant": "ant", "bee": "cat", "cat": "bee", HOSTILE: HOSTILE}
    return taught({name: name for name in ("ant", "bee", "cat")}), taught(
        second, base=make_base("dinov2"), image_size=24
    )


def test_labelled_images_are_fixed_or_broken_and_the_shared_classes_are_tested_apart(models):
    comparison = compare(*models, dataset(["fox", "ant", "bee", HOSTILE], 7, seed=1))
    assert (comparison.broken, comparison.fixed) == (list(range(14, 21)), list(range(21, 28)))
    assert (comparison.images, comparison.accuracy, comparison.p_value) == (21, (2 / 3, 2 / 3), 1)
    assert comparison.changes == {"bee": -100, "ant": 0, HOSTILE: 100}
    assert (comparison.shared.accuracy, comparison.shared.p_value) == ((1, 0.5), pytest.approx(2 / 2**7))


def test_copies_of_an_image_are_all_listed_and_are_no_further_evidence(models):
    comparison = compare(*models, 10 * [(pictures("bee", 1, seed=1)[0], "bee")])
    assert (len(comparison.broken), comparison.p_value) == (10, 1)


@pytest.mark.parametrize("form", ["images", "folder", "camera's folders", "list", "empty labels", "data set"])
def test_unlabelled_images_give_the_disagreements(models, form, tmp_path):
    images = [*pictures("ant", 2, seed=1), *pictures("bee", 2, seed=1)]
    folder = tmp_path / "card" / "100CANON"
    folder.mkdir(parents=True)
    for index, image in enumerate(images):
        image.save(folder / f"{index}.png")
    header, end = ("file,label", ",") if form == "empty labels" else ("file", "")
    (tmp_path / "list.csv").write_text("\n".join([header, *(f"card/100CANON/{index}.png{end}" for index in range(4))]))
    forms = {"images": images, "folder": folder, "camera's folders": folder.parent}
    forms["data set"] = dataset(["ant", "bee"], 2, seed=1).remove_columns("label")
    comparison = compare(*models, forms.get(form, tmp_path / "list.csv"))
    assert sorted((one.position, one.answers) for one in comparison.disagreements) == [
        (at, ("bee", "cat")) for at in (2, 3)
    ]
    assert (comparison.fixed, comparison.broken, comparison.p_value) == ([], [], None)


def test_a_list_with_some_labels_missing_is_refused(models, tmp_path):
    write_folder(tmp_path, ["ant"], 2)
    (tmp_path / "list.csv").write_text("file,label\nant/0.png,ant\nant/1.png,\n")
    with pytest.raises(ValueError, match="1 of 2 rows lack one"):
        compare(*models, tmp_path / "list.csv")


def test_validation_is_the_same_comparison():
    old, new = (taught({"ant": "ant", "bee": "bee"}) for _ in range(2))
    held_out = dataset(["ant", "bee", "cat"], seed=1)
    validation = trainer_for(new).train_task(dataset(["cat"]), validation=held_out).validation
    assert validation.comparison == compare(old, new, held_out)
    assert len(validation.comparison.fixed) == 6


def test_the_page_has_a_picture_of_each_change_and_keeps_names_as_text(models, tmp_path):
    comparison = compare(*models, dataset(["ant", "bee", HOSTILE], 3, seed=1))
    write_comparison_page(comparison, tmp_path / "page.html", names=("<i>old", "new"))
    page = (tmp_path / "page.html").read_text()
    assert page.count("<img") == 6 and "Broken: 3" in page and "&lt;b&gt;=dog" in page
    assert HOSTILE not in page and "<i>" not in page


def test_the_command_compares_with_and_without_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base = save_base("vit", tmp_path / "base")
    for site, names in {"a": ["ant", "bee"], "b": ["ant", "bee", "cat"]}.items():
        assert main(["learn", site, str(write_folder(tmp_path / f"{site}-photos", names)), "--base", base]) == 0
    write_folder(tmp_path / "test", ["ant", "cat"], seed=1)
    capsys.readouterr()
    assert main(["compare", "a", "b", "test", "--report", "page.html"]) == 0
    assert "6 fixed and 0 broken. That is beyond chance (p = 0.031)" in capsys.readouterr().out
    assert main(["compare", "a", "b", "test/cat", "--format", "json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["disagreements"]) == 6
    assert "From a to b" in (tmp_path / "page.html").read_text()
