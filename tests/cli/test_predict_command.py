"""What the `predict` command prints, and when."""

import csv
import io
import json

import pytest

from continual_prompts import ContinualModel
from continual_prompts.cli import main, models

from .. import tiny
from ..data.test_decoding import write_thermal


@pytest.fixture(scope="module")
def model():
    return tiny.teach(tiny.make_model("simplecil"), tiny.TASKS[:1])


@pytest.fixture
def run(model, tmp_path, monkeypatch, capsys):
    def run(flags=""):
        assert main(["predict", "model", "photos", *flags.split()]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "opened_model", lambda options: model)
    tiny.write_folder(tmp_path / "photos", tiny.TASKS[0], count=2)
    return run


@pytest.mark.parametrize(("form", "header"), [("table", 1), ("csv", 1), ("jsonl", 0)])
def test_each_batch_is_printed_before_the_next_is_predicted(form, header, run, monkeypatch, capsys):
    lines_before = []
    real = ContinualModel.predict

    def watched(*arguments, **keywords):
        lines_before.append(capsys.readouterr().out.count("\n"))
        return real(*arguments, **keywords)

    monkeypatch.setattr(ContinualModel, "predict", watched)
    assert run(f"--format {form} --batch-size 2").count("\n") == 2
    assert lines_before == [0, header + 2, 2]


def test_json_lines_hold_what_json_does(run):
    lines = run("--format jsonl --top-k 2").splitlines()
    assert len(lines) == 6 and list(map(json.loads, lines)) == json.loads(run("--format json --top-k 2"))


def test_a_table_is_aligned_across_batches(run, tmp_path):
    (tmp_path / "photos/cat/1.png").rename(tmp_path / "photos/cat/a longer name.png")
    header, *lines = run("--batch-size 2").splitlines()
    assert [line[header.index("label") :][:3] for line in lines] == ["ant", "ant", "bee", "bee", "cat", "cat"]


@pytest.mark.parametrize(
    ("flags", "calibrated", "has_candidates"),
    [("", None, False), ("--threshold 0.9", None, True), ("", 0.9, True), ("--threshold 0", 0.9, False)],
)
def test_candidates_have_a_column_whenever_a_threshold_applies(flags, calibrated, has_candidates, run, monkeypatch):
    monkeypatch.setattr(ContinualModel, "threshold", calibrated)
    columns = ["file", "label", "score", *(["candidate", "reason"] if has_candidates else []), "distance"]
    assert run(flags).splitlines()[0].split() == run(f"{flags} --format csv").splitlines()[0].split(",") == columns


def test_a_row_under_the_threshold_names_its_candidate(run):
    rows = list(csv.DictReader(io.StringIO(run("--format csv --threshold 0.5 --top-k 2 --classes ant bee"))))
    assert [(row["label"], row["candidate"], row["reason"]) for row in rows[:2]] == [
        ("ant", "", ""),
        ("", "bee", "low score"),
    ]


def test_a_very_long_name_gets_a_short_line(capsys):
    assert main(["predict", "model", "iVBO" * 2000]) == 1
    assert 0 < len(capsys.readouterr().err) < 200


def test_blank_deep_pictures_get_one_warning(run, tmp_path, caplog):
    write_thermal(tmp_path / "photos/thermal")
    run("--batch-size 2")
    assert ["as do 7 more" in text for text in caplog.messages] == [True]


def test_a_whole_batch_may_be_unreadable(run, tmp_path, capsys):
    for file in (tmp_path / "photos/ant").iterdir():
        file.write_text("oops")
    assert main(["predict", "model", "photos", "--format", "csv", "--batch-size", "2"]) == 1
    output = capsys.readouterr()
    assert [row["label"] for row in csv.DictReader(io.StringIO(output.out))] == ["bee", "bee", "cat", "cat"]
    assert output.err.count("Cannot read") == 2
