"""Surveys of heaps whose true classes are known to the test."""

import copy
import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from datasets import DatasetDict
from PIL import Image
from torch.utils.data import StackDataset

from continual_prompts import load_images
from continual_prompts.cli import main
from continual_prompts.survey import findings
from continual_prompts.survey.clusters import Clusters, refined_ids
from continual_prompts.survey.picks import SHARPNESS, covering

from .. import tiny

KNOWN = ["ant", "bee", "cat", "dog", "eel"]
NEW = ["fox", "gnu", "hen"]


@pytest.fixture(scope="module")
def model():
    return tiny.teach(tiny.make_model("lora"), [KNOWN])


def heap(names, count=12):
    """Unseen images, and each one's class."""
    images = [image for name in names for image in tiny.pictures(name, count, seed=1)]
    return images, [name for name in names for _ in range(count)]


def classes_of(groups, truth):
    return sorted(sorted({truth[position] for position in group}) for group in groups)


@pytest.mark.parametrize("count", [5, 12, 60])
@pytest.mark.parametrize(("known", "new"), [(KNOWN, NEW), (KNOWN, NEW[:1]), (KNOWN, []), ([], NEW), ([], NEW[:1])])
def test_new_classes_become_groups_and_known_images_are_named(known, new, count, model):
    images, truth = heap(known + new, count)
    before = model.bundle()
    survey = model.survey(images)
    assert classes_of(survey.groups, truth) == [[name] for name in new]
    assert sum(map(len, survey.groups)) >= 0.9 * count * len(new)
    assert all(truth[position] == name for position, name in survey.known.items())
    assert len(survey.known) >= 0.9 * count * len(known)
    assert not survey.drifted and model.bundle() == before


@pytest.mark.parametrize("taught", [0, 1, 2])
@pytest.mark.parametrize("method", ["lora", "rainbow"])
def test_a_model_of_few_classes_or_none_finds_the_others(method, taught):
    model = tiny.teach(tiny.make_model(method), [KNOWN[:taught]] if taught else [])
    images, truth = heap(KNOWN)
    survey = model.survey(images)
    assert classes_of(survey.groups, truth) == [[name] for name in KNOWN[taught:]]
    assert set(survey.known.values()) == set(KNOWN[:taught])


def test_the_picks_cover_every_new_class_before_any_known_one(model):
    images, truth = heap(KNOWN + NEW)
    assert sorted(truth[position] for position in model.survey(images, budget=3).to_label) == NEW
    assert model.survey(images, budget=0).to_label == []
    assert sorted(model.survey(images[:7], budget=99).to_label) == list(range(7))


@pytest.mark.parametrize("seed", range(3))
def test_each_pick_is_the_one_that_most_raises_the_coverage(seed):
    torch.manual_seed(seed)
    points = F.normalize(torch.randn(40, 4))
    covered = best = (torch.rand(40) < 0.3).float()
    kernel = (SHARPNESS * (points @ points.T - 1)).exp()
    for pick in covering(points, covered, 8):
        coverages = best.maximum(kernel).sum(dim=1)
        assert coverages[pick] == pytest.approx(coverages.max())
        best = best.maximum(kernel[pick])


def test_a_clusters_length_is_that_of_its_true_mean():
    torch.manual_seed(0)
    ids = torch.arange(500).repeat_interleave(4)
    clusters = Clusters.of(3 * F.normalize(torch.randn(500, 100))[ids] + torch.randn(2000, 100), ids)
    assert (clusters.lengths.mean(), clusters.spread) == pytest.approx((9, 100), rel=0.05)


def test_a_scene_counts_once(model):
    images, _ = heap(KNOWN)
    stray = tiny.pictures("owl", 1)[0].resize((64, 64))
    copies = [stray.resize((edge, edge)) for edge in range(60, 68)]
    survey = model.survey([*images, *copies], budget=99)
    assert [sorted(scene) for scene in survey.copies] == [list(range(60, 68))]
    assert len(model.survey(copies).to_label) == 1
    assert len(survey.to_label) == 61 and not survey.groups  # one scene is no class


def test_the_sharpest_image_stands_for_its_scene(model):
    original = tiny.pictures("owl", 1)[0]
    blurred = Image.blend(original, original.resize((8, 8)).resize(original.size), 0.2)
    survey = model.survey([blurred, original, *heap(KNOWN)[0]], budget=99)
    assert survey.copies == [[1, 0]] and 1 in survey.to_label and 0 not in survey.to_label


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_class_of_few_images_has_not_drifted_for_that(count):
    model = tiny.make_model("lora")
    tiny.trainer_for(model).train_task(tiny.dataset(KNOWN, count))
    assert not model.survey(heap(KNOWN)[0]).drifted


def test_a_fixed_cameras_pictures_of_different_things_are_different_scenes(model):
    ground = np.asarray(tiny.pictures("belt", 1)[0])
    images = []
    for colour in [(255, 0, 0), (0, 0, 255)] * 4:
        pixels = ground.copy()
        pixels[8:10, 8:10] = colour
        images.append(pixels)
    assert model.survey(images).copies == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_classes_that_a_new_camera_has_changed_are_no_new_classes(model):
    images, truth = heap(KNOWN)
    survey = model.survey([Image.blend(image, Image.new("RGB", image.size, "orange"), 0.15) for image in images])
    assert len(survey.drifted) >= 3 and len(survey.groups) <= 1
    assert [{truth[one] for one in own} for own in survey.drifted_images] == [{name} for name in survey.drifted]


def test_a_heap_larger_than_the_sample_has_the_same_groups(model, monkeypatch):
    monkeypatch.setattr(findings, "SAMPLE", 60)
    images, truth = heap(KNOWN, 60)
    new_images, new_truth = heap(NEW, 8)
    survey = model.survey(images + new_images)
    assert classes_of(survey.groups, truth + new_truth) == [[name] for name in NEW]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_images_are_a_heap_too(count, model):
    images, _ = heap(["bee"], count)
    assert model.survey(images).known == dict.fromkeys(range(count), "bee")
    assert tiny.make_model("lora").survey(images[:1] * count).to_label == [0]


def test_every_kind_of_input_gives_the_same_findings(model, tmp_path):
    folder = tiny.write_folder(tmp_path / "heap", ["ant", "fox"], 6, seed=1)
    files = sorted(map(str, folder.glob("*/*")))
    names = [Path(file).relative_to(tmp_path).as_posix() for file in files]
    lists = {
        "bare.txt": names,
        "one-column.csv": ["\ufefffile", *names],
        "unlabelled.csv": ["file,label", *(f"{name}," for name in names)],
        "split.csv": ["split;path", *(f"{'train' if row % 2 else 'test'};{name}" for row, name in enumerate(names))],
        "ids.csv": ["photo-id", *(name.removesuffix(".png") for name in names)],
        "rows.jsonl": [json.dumps({"image": name}) for name in names],
    }
    for name, lines in lists.items():
        (tmp_path / name).write_text("\r\n".join(lines))
    data = tiny.dataset(["ant", "fox"], 6, seed=1)
    data.to_parquet(tmp_path / "rows.parquet")
    expected = model.survey(files)
    kinds = [folder, load_images(folder), data, data.remove_columns("label"), pd.DataFrame({"file": files})]
    kinds += [np.stack(data[:]["image"]), iter(files), *(tmp_path / name for name in [*lists, "rows.parquet"])]
    kinds += [data["image"], pd.Series(files), DatasetDict(test=data), StackDataset(files, [-1] * 12)]
    assert expected.groups and all(model.survey(images) == expected for images in kinds)


def test_an_unreadable_file_is_named_and_keeps_its_position(model, tmp_path, caplog):
    (tmp_path / "torn.jpg").write_text("no picture")
    survey = model.survey([tmp_path / "torn.jpg", *heap(["bee"], 3)[0]])
    assert (survey.unreadable, list(survey.known)) == ([0], [1, 2, 3]) and "torn.jpg" in caplog.text
    with pytest.raises(ValueError, match="None of the images"):
        model.survey([tmp_path / "torn.jpg"])


def test_every_row_of_a_list_keeps_its_position(model, tmp_path, base_folders, capsys):
    model.save_pretrained(tmp_path / "model")
    tiny.write_folder(tmp_path, ["bee"], 2, seed=1)
    (tmp_path / "list.txt").write_text("bee/0.png\nbee/0.png\nbee\nThumbs.db\nbee/1.png")
    paths = [str(tmp_path / name) for name in ("model", "list.txt")]
    assert main(["survey", *paths, "--base", base_folders["vit"], "--format", "json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["copies"], found["unreadable"], list(found["known"])) == ([[0, 1]], [2, 3], ["0", "1", "4"])
    with pytest.raises(TypeError, match="even for one"):
        model.survey(np.zeros((16, 16, 3), np.uint8))


def test_what_cannot_be_surveyed_is_refused_before_anything_is_read(model, monkeypatch):
    monkeypatch.setattr(findings, "MAX_IMAGES", 2)
    for surveyor, images, budget, message in [
        (model, [], 1, "No image"),
        (model, ["missing.jpg"] * 3, 1, "at most 2 images"),
        (model, ["missing.jpg"], 6001, "at most 6,000"),
        (model, ["missing.jpg"], -1, "budget must be"),
        (tiny.teach(tiny.make_model("simplecil")), ["missing.jpg"], 1, "cannot survey"),
    ]:
        with pytest.raises(ValueError, match=message):
            surveyor.survey(images, budget)


def test_a_retired_class_is_new_again(model):
    model = copy.deepcopy(model)
    model.retire_class("bee")
    images, truth = heap(KNOWN)
    survey = model.survey(images)
    assert classes_of(survey.groups, truth) == [["bee"]]
    assert all(truth[position] == name for position, name in survey.known.items())


def test_the_commands_formats_give_the_same_findings(model, tmp_path, base_folders, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    expected = model.survey(tiny.write_folder(Path("=heap"), ["ant", "bee", "fox"], 8, seed=1), budget=2)

    def output(*flags):
        assert main(["survey", "model", "=heap", "--budget", "2", "--base", base_folders["vit"], *flags]) == 0
        return capsys.readouterr().out

    document = json.loads(output("--format", "json"))
    assert (document["groups"], document["to_label"]) == (expected.groups, expected.to_label)
    assert document["known"] == {str(position): name for position, name in expected.known.items()}
    rows = list(csv.DictReader(io.StringIO(output("--format", "csv"))))
    assert [row["file"] for row in rows] == [f"'{file}" for file in document["files"]]
    assert [(row["known"], row["group"]) for row in rows[::8]] == [("ant", ""), ("bee", ""), ("", "1")]
    assert "8 form 1 group(s)" in output("--report", "page.html") and Path("page.html").is_file()


def test_a_sample_of_a_heap_that_takes_its_classes_in_turns_has_them_all(monkeypatch):
    monkeypatch.setattr(findings, "SAMPLE", 200)
    sample = findings._sample(torch.zeros(4000, dtype=torch.bool))
    assert len(sample.unique()) == 200
    assert len((sample % 20).unique()) == 20


def test_a_known_class_draws_its_images_out_of_a_cluster_that_it_shares():
    torch.manual_seed(0)
    means = torch.randn(5, 200)
    means[4] = means[0] + 0.7 * torch.randn(200)  # a new look-alike of a known class
    labels = torch.arange(5).repeat(12)
    features = means[labels] + torch.randn(60, 200)
    ids = refined_ids(features, torch.arange(50), labels[:50] % 4, means[:4], torch.full((4,), 20))
    assert torch.equal(ids, labels)
