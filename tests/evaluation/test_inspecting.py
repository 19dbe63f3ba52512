"""Suspect labels, evaluation's details, thresholds, and the commands that show them."""

import copy
import csv
import io
import json
import math
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch.testing import assert_close

from continual_prompts import AutoContinualModel
from continual_prompts.classifiers.doubts import doubts
from continual_prompts.classifiers.moments import Moments
from continual_prompts.classifiers.whitening import whitening_of
from continual_prompts.cli import main
from continual_prompts.evaluation.thresholds import widest_limits
from continual_prompts.utils.metrics import wilson_interval

from .. import tiny
from ..editing.test_corrections import learned, pairs, reloaded
from ..tiny import TASKS, files_in, trainer_for


def mislabelled(look, label, count=1, seed=7):
    return [(image, label) for image in tiny.pictures(look, count, seed)]


@pytest.fixture
def model():
    return learned([pairs(names) for names in TASKS[:2]])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys, base_folders):
    """Runs a command line beside a `model` that has learned the folder `spring`."""
    monkeypatch.chdir(tmp_path)
    tiny.write_folder(tmp_path / "spring", TASKS[0])
    tiny.write_folder(tmp_path / "autumn", TASKS[1])
    tiny.write_folder(tmp_path / "held-out", TASKS[0] + TASKS[1], 12, seed=1)
    Path("frozen.toml").write_text(f"method = 'simplecil'\nclassifier = 'gaussian'\nbase = '{base_folders['vit']}'")

    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    run("learn model spring --config frozen.toml")
    return run


# Labels


def test_an_image_is_judged_as_if_it_had_been_left_out():
    features = F.normalize(torch.randn(24, 10, generator=torch.Generator().manual_seed(0)))
    labels = torch.arange(24) % 3
    margins, rivals = doubts(features, labels, None, torch.ones(24, dtype=torch.bool))
    matrix, _, weight = whitening_of([Moments.of(features, labels, 3)])

    def means_and_scatter(rows):
        means = torch.stack([features[rows & (labels == label)].mean(dim=0) for label in range(3)])
        residuals = features[rows] - means[labels[rows]]
        return means, residuals.T @ residuals

    shrinkage = torch.linalg.inv(matrix @ matrix.T) - weight * means_and_scatter(labels >= 0)[1]
    for row, label in enumerate(labels):
        others = torch.arange(24) != row
        means, scatter = means_and_scatter(others)
        offsets = features[row] - means
        distances = (offsets @ torch.linalg.inv(shrinkage + weight * scatter) * offsets).sum(dim=1)
        distances /= 1 + 1 / labels[others].bincount()
        nearest, rival = distances.index_fill(0, label, math.inf).min(dim=0)
        assert rivals[row] == rival and margins[row] == pytest.approx(math.log(distances[label] / nearest), abs=1e-3)


@pytest.mark.parametrize("method", ["rainbow", "simplecil"])
def test_wrong_labels_are_named_and_right_ones_are_not(method):
    data = mislabelled("bee", "ant") + pairs(TASKS[0], 8)
    report = trainer_for(tiny.first_task_model(method), epochs=1).train_task(data)
    assert [(one.row, one.label, one.suggestion) for one in report.suspect_labels] == [(0, "ant", "bee")]


def test_several_images_of_an_earlier_class_are_found_under_a_new_one(model):
    suspects = trainer_for(model).train_task(mislabelled("ant", "fox", 3) + pairs(["fox"], 12)).suspect_labels
    assert sorted((one.row, one.suggestion) for one in suspects) == [(0, "ant"), (1, "ant"), (2, "ant")]


def test_the_same_picture_under_two_labels_is_named(model):
    twice, known = tiny.pictures("fox", 1, seed=3)[0], tiny.pictures("ant")[0]
    report = trainer_for(model).train_task([(twice, "fox"), (twice, "gnu"), (known, "gnu"), *pairs(TASKS[2])])
    found = [(one.row, one.suggestion, one.reason) for one in report.suspect_labels]
    assert found == [(0, "gnu", "same picture"), (1, "fox", "same picture"), (2, "ant", "same picture")]


# Evaluation


@pytest.mark.parametrize(("right", "total"), [(0, 5), (7, 9), (1000, 1000), (830, 1193)])
def test_the_statistics_are_scipys(right, total):
    expected = stats.binomtest(right, total).proportion_ci(method="wilson")
    assert wilson_interval(right, total) == pytest.approx(expected, abs=1e-4)


def test_the_details_are_those_of_predicting_each_image(model):
    data = pairs(TASKS[0], 4, seed=1) + pairs(["dog"], 1) + [(image, "ant") for image in tiny.probe_images()]
    cameras = ["left", "right", "right"] * 9
    report = trainer_for(model).evaluate(data, by=cameras)
    answers = [best for (best,) in model.predict([image for image, _ in data])]
    wrong = [row for row, (_, label) in enumerate(data) if answers[row]["label"] != label]
    wrong.sort(key=lambda row: -answers[row]["score"])
    assert [(error.row, error.answer) for error in report.errors] == [(row, answers[row]["label"]) for row in wrong]
    assert {(one.label, one.answer): one.images for one in report.confusions} == Counter(
        (data[row][1], answers[row]["label"]) for row in wrong
    )
    assert report.per_group["left"] == pytest.approx(1 - sum(cameras[row] == "left" for row in wrong) / 9)
    assert (report.right, report.learned_images, report.images_per_task["task-2"]) == (27 - len(wrong), 1, 1)
    for point in report.coverage_curve:
        accepted = [row for row, answer in enumerate(answers) if answer["score"] >= point.threshold]
        assert (point.coverage, point.error) == (len(accepted) / 27, len({*accepted} & {*wrong}) / len(accepted))


def test_predicting_among_some_classes(model):
    everything = tiny.probe(model)[:, [3, 1]].softmax(dim=1)
    some = model.predict(tiny.probe_images(), top_k=5, classes=["dog", "bee", "dog"])
    scores = [{one["label"]: one["score"] for one in top} for top in some]
    assert_close(torch.tensor([[one["dog"], one["bee"]] for one in scores]), everything)
    with pytest.raises(ValueError, match="Did you mean 'dog'"):
        model.predict([], classes=["dogs"])


def test_a_lower_precision_is_used_and_gives_nearly_the_same(model):
    images = [image for image, _ in pairs(TASKS[0], 2, seed=1)]
    full, half = (model.predict(images, precision=precision) for precision in ("fp32", "bf16"))
    assert full != half and [top[0]["label"] for top in full] == [top[0]["label"] for top in half]
    with pytest.raises(ValueError, match="precision must be"):
        model.predict(images, precision="int8")


# Thresholds


@pytest.mark.parametrize("errors_are_untaught", [False, True])
@pytest.mark.parametrize(("images", "max_error"), [(45, 0.1), (200, 0.3)])
def test_a_promise_that_is_barely_false_is_seldom_made(images, max_error, errors_are_untaught):
    """The hardest case: every pair of limits errs a hair too often, so any that passes is a false promise."""
    generator = torch.Generator().manual_seed(0)
    false_promises = 0
    for _ in range(1000):
        scores, distances, luck = torch.rand(3, images, generator=generator)
        is_right = luck > 1.001 * max_error
        is_taught = is_right if errors_are_untaught else torch.ones_like(is_right)
        false_promises += widest_limits(scores, distances, is_right, is_taught, max_error) is not None
    assert 0 < false_promises <= 50


@pytest.mark.parametrize(("images", "max_error"), [(300, 0.1), (1000, 0.05), (3000, 0.02)])
def test_the_promise_holds_and_is_not_much_too_careful(images, max_error):
    """A score here is the true chance of being right, so a threshold's true error rate is known."""
    generator = torch.Generator().manual_seed(0)
    errors = []
    for _ in range(100):
        scores = 1 - 0.5 * torch.rand(images, generator=generator) ** 4
        is_right = torch.rand(images, generator=generator) < scores
        limits = widest_limits(scores, torch.rand(images, generator=generator), is_right, scores > 0, max_error)
        errors.append((1 - limits.score) / 5)
    assert sum(error > max_error for error in errors) <= 5 and sum(errors) / 100 > 0.5 * max_error


def test_a_refusal_names_the_lowest_error_that_can_be_promised(model):
    held_out = pairs(TASKS[0], 10, seed=1) + mislabelled("ant", "bee", 6)
    with pytest.raises(ValueError, match="the lowest max_error") as refusal:
        trainer_for(model).calibrate(held_out, max_error=0.05)
    lowest = float(str(refusal.value).split()[-1].rstrip("."))
    assert trainer_for(model).calibrate(held_out, max_error=lowest).error < lowest
    with pytest.raises(ValueError, match="promise"):
        trainer_for(model).calibrate(held_out, max_error=lowest - 0.01)


@pytest.mark.parametrize("classes", [["ant"], ["ant", "bee"]])
@pytest.mark.parametrize("classifier", ["gaussian", "statistics"])
def test_a_model_of_one_or_two_classes_rejects_others_once_it_is_calibrated(classes, classifier, tmp_path):
    model = learned([pairs(classes, 20)], method="simplecil", classifier=classifier)
    own, others = ([image for image, _ in pairs(names, 10, seed=2)] for names in (classes, TASKS[1] + TASKS[2]))

    def share_labelled(images, **options):
        return sum(top[0]["label"] is not None for top in model.predict(images, **options)) / len(images)

    assert share_labelled(others, threshold=0.5) == 1
    report = trainer_for(model).calibrate(pairs(classes, 40, seed=1), max_error=0.1)
    model = reloaded(model, tmp_path)
    assert model.threshold == report.threshold and report.coverage > 0.9
    assert share_labelled(own) >= 0.8 and share_labelled(others) <= 0.1 and share_labelled(others, threshold=0.1) <= 0.1
    assert share_labelled(others, threshold=0) == 1 and model.predict(others)[0][0]["candidate"] in classes


def test_images_of_untaught_classes_count_as_errors(model):
    held_out = pairs(TASKS[0], 20, seed=1)
    with pytest.raises(ValueError, match="No threshold can promise at most 10%"):
        trainer_for(model).calibrate(held_out + mislabelled("ant", "termite", 200), max_error=0.1)
    report = trainer_for(model).calibrate(held_out + pairs(["fox"], 9), max_error=0.1)
    assert (report.images, report.unknown_images, report.unknown_accepted) == (69, 9, 0)
    lookalikes = [(image, "termite") for image, _ in held_out]
    assert trainer_for(model).evaluate(held_out + lookalikes).calibrated.error == 0.5


@pytest.mark.parametrize(
    ("data", "max_error", "complaint"),
    [
        (pairs(TASKS[0], 20, seed=1), 0.02, "at least 156 held-out images .* there are 60"),
        (pairs(TASKS[0], 1, seed=1) * 40, 0.1, "there are 3"),
        (pairs(TASKS[0] + TASKS[1]), 0.2, "there are 0. Left out: 30 image"),
        (pairs(TASKS[0]), 2, "a share between 0 and 1"),
    ],
)
def test_a_promise_that_cannot_be_made_is_refused(data, max_error, complaint, model):
    with pytest.raises(ValueError, match=complaint):
        trainer_for(model).calibrate(data, max_error)
    assert model.threshold is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.add_examples(pairs(["ant"], 1, seed=5)),
        lambda model: model.forget(tiny.pictures("ant")[:1]),
        lambda model: model.retire_class("ant"),
        lambda model: model.undo_task(),
        lambda model: trainer_for(model).train_task(pairs(["fox"])),
        lambda model: setattr(model.config, "second_pass_threshold", 0.1),
    ],
)
def test_a_changed_model_goes_on_withholding_labels_and_asks_to_be_calibrated(change, model, caplog, tmp_path):
    trainer_for(model).calibrate(pairs(TASKS[0], 12, seed=1), max_error=0.1)
    model.rename_class("cat", "lynx")
    stranger = tiny.pictures("gnu", 1)
    assert model.predict(stranger)[0][0]["label"] is None and not caplog.text
    change(model)
    caplog.clear()
    model = reloaded(model, tmp_path)
    assert model.predict(stranger)[0][0]["label"] is None and "Calibrate it again" in caplog.text
    assert model.needs_calibrating and model.predict(tiny.pictures("bee", 1, seed=4))[0][0]["label"] == "bee"


def test_undoing_a_task_brings_back_the_calibration_from_before_it(model, tmp_path):
    first = trainer_for(model).calibrate(pairs(TASKS[0], 12, seed=1), max_error=0.1)
    trainer_for(model).train_task(pairs(TASKS[2]))
    assert trainer_for(model).calibrate(pairs(TASKS[2], 12, seed=1), max_error=0.2).threshold != first.threshold
    model = reloaded(model, tmp_path)
    with_less = copy.deepcopy(model)
    with_less.retire_class("ant")
    for one in (model, with_less):
        one.undo_task()
    assert model.threshold == with_less.threshold == first.threshold
    assert with_less.needs_calibrating and not model.needs_calibrating


# Commands


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = Counter(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        assert all(value.startswith("data:") for name, value in attributes if name in ("src", "href"))

    def handle_data(self, data):
        self.text += data


def test_evaluate_by_a_column_with_a_page_in_which_names_stay_text(run):
    name, camera = "<script>&amp;", "<i>door"
    run(f"rename model bee {name}")
    Path("held-out/bee/0.png").rename("held-out/bee/x&lt;.png")
    rows = ["held-out/ant/0.png,ant,gate", f"held-out/bee/x&lt;.png,ant,{camera}", f"held-out/cat/0.png,cat,{camera}"]
    Path("list.csv").write_text("\n".join(["file,label,camera", *rows]))
    output = run("evaluate model list.csv --by camera --report report.html")
    assert "2 right and 1 wrong" in output.out and "bee/x&lt;.png" in output.out and "device: cpu" in output.err
    page = Page(Path("report.html").read_text())
    assert (page.tags["img"], page.tags["svg"], page.tags["script"], page.tags["i"]) == (1, 1, 0, 0)
    assert all(text in page.text for text in (name, camera, "x&lt;.png"))
    table = csv.reader(io.StringIO(run("evaluate model list.csv --by camera --format csv").out))
    assert ["by camera", camera, "0.5", "1", "2"] in table
    assert "Did you mean 'camera'" in run("evaluate model list.csv --by camra", status=1).err


def test_a_task_that_costs_too_much_is_not_saved(run):
    Path("held-out/dog").rename("autumn/dogs")
    Path("held-out/bee").rename("autumn/wasp")
    tiny.write_folder(Path("held-out"), ["bee"], 12, seed=2)
    before = files_in(Path("model"))
    output = run("learn model autumn --validation held-out --max-drop 5", status=1)
    assert "'bee' would lose" in output.err and files_in(Path("model")) == before
    assert output.out.partition("change")[2].splitlines()[1].startswith("bee") and "overall" in output.out
    assert "needs --validation" in run("learn model autumn --max-drop 5", status=1).err
    document = json.loads(run("learn model autumn --validation held-out --max-drop 100 --format json").out)
    assert document["saved"] and next(iter(document["validation"]["changes"])) == "bee"


def test_a_validation_list_has_an_image_folder_of_its_own(run):
    Path("list.csv").write_text("file,label\ndog/0.png,dog\neel/0.png,eel")
    line = "learn model list.csv --image-folder autumn --validation list.csv"
    run(line, status=1)
    output = run(f"{line} --validation-image-folder held-out").out
    assert "overall, on 2 images" in output and "flatters" not in output


def test_a_dry_run_shows_what_was_understood_and_writes_nothing(run):
    Path("autumn/dog/notes.doc").write_text("")
    output = run("learn new autumn --config frozen.toml --dry-run").out
    assert all(part in output for part in ("a folder per class", "notes.doc", "device:   cpu", "dog    6"))
    assert not Path("new").exists()
    assert "Cannot use the device 'gpu'" in run("learn model autumn --device gpu", status=1).err


def test_a_wrong_label_is_found_corrected_and_forgotten(run):
    Path("held-out/bee/0.png").rename("autumn/dog/stray.png")
    assert run("learn model autumn --name autumn").out.split()[-5:-1] == ["dog", "bee", "looks", "alike"]
    assert "1 relabelled" in run("correct model bee autumn/dog/stray.png").out
    assert "Coverage:" in run("calibrate model held-out --max-error 0.1").out
    assert "for at most 10% errors" in run("info model").out
    output = run("forget model autumn/dog/stray.png held-out/ant/0.png").out
    assert all(part in output for part in ("Forgot 1", "unknown    held-out/ant/0.png", "LoRA", "Hub commits"))
    run("forget model autumn/dog/stray.png", status=1)
    Path("autumn/eel/0.png").write_bytes(b"")
    assert "--skip-unreadable" in run("forget model autumn/eel", status=1).err
    assert "Forgot 5" in run("forget model autumn/eel --skip-unreadable").out
    assert "went with it: ant, bee, cat" in run("undo model --task task-1").out
    described = run("info model").out
    assert all(part in described for part in ("stale", "removed:   task-1", " kB")) and "ant" not in described.split()
    model = AutoContinualModel.from_pretrained("model", device="cpu")
    assert model.id2label == {0: "dog", 1: "eel"} and "classes=2, tasks=1" in repr(model) and "\n" not in repr(model)


def test_a_folder_can_be_predicted_in_python(run):
    model = AutoContinualModel.from_pretrained("model")
    assert [best["label"] for (best,) in model.predict("spring")] == [name for name in TASKS[0] for _ in range(6)]
    assert len(model.embed(Path("spring"))) == 18


def test_a_reused_name_saves_nothing_without_its_flag(run):
    Path("autumn/dog").rename("autumn/bee")
    Path("held-out/ant").rename("autumn/cat")
    before = files_in(Path("model"))
    assert "'cat'" in run("learn model autumn", status=1).err and files_in(Path("model")) == before
    run("learn model autumn --same-classes")


@pytest.mark.parametrize("line", ["calibrate model held-out", "undo model", "predict model spring", "push model me/x"])
def test_a_command_for_one_process_refuses_several(line, run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "by itself" in run(line, status=1).err


def test_merging_says_how_to_go_back(model, caplog):
    model.rename_class("ant", "bee")
    assert "give its images the label 'ant' again" in caplog.text
    model.add_examples(pairs(["ant"]))
    assert model.predict(tiny.pictures("ant", 1, seed=1))[0][0]["label"] == "ant"


def test_info_imports_no_torch():
    folder = next(Path(__file__).parents[1].glob("format_1/**/continual_config.json")).parent
    code = "import sys; from continual_prompts.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert b"method:" in subprocess.check_output([sys.executable, "-c", code, "info", folder])
