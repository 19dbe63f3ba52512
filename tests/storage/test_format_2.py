"""Models that were saved in format 2 open whole."""

import json
from pathlib import Path

import numpy as np
import pytest

from continual_prompts import ContinualModel

from .. import tiny
from .. import write_format_fixtures as fixtures

ROOT = Path(__file__).parents[1] / "format_2"
ANSWERS = json.loads((ROOT / "answers.json").read_text())


def load_base():
    return fixtures.load_base(ROOT.with_name("format_1"))


def load(name):
    return ContinualModel.from_pretrained(load_base(), ROOT / name)


@pytest.mark.parametrize("name", ANSWERS)
def test_it_gives_its_old_answers(name):
    for best, old in fixtures.predictions_beside_saved(load(name), ANSWERS[name]):
        assert {key: best[key] for key in best.keys() - {"distance", "reason"}} == pytest.approx(old, abs=2e-3)


@pytest.mark.parametrize("name", [name for name in ANSWERS if name != "inference-only"])
def test_it_knows_its_images_undoes_and_learns(name):
    model = load(name)
    assert tiny.trainer_for(model).evaluate(tiny.dataset(["cat"], 16)).learned_images == 16
    model.undo_task()
    tiny.teach(model, [["ibis", "jay"]], epochs=1)
    assert model.task_names[:-1] == ANSWERS[name]["tasks"][:-1] and tiny.probe(model).isfinite().all()


def test_it_still_sees_white_ink_on_white():
    drawing = np.uint8(np.dstack([255 * np.eye(tiny.SIZE)] * 4))
    assert np.min(load("paper").preprocessing.frames(drawing)[0]) == 255


@pytest.mark.parametrize("name", ["mended", "two-passes"])
def test_its_examples_can_be_forgotten(name):
    examples = tiny.pictures("hen", 2, seed=int(name == "mended"))
    assert load(name).forget(examples).removed_classes == ["hen"]


def test_it_takes_more_examples_and_knows_those(tmp_path):
    model = load("mended")
    examples = tiny.pictures("hen", 3, seed=8)
    model.add_examples([(image, "hen") for image in examples])
    model.save_pretrained(tmp_path)
    assert len(ContinualModel.from_pretrained(load_base(), tmp_path).forget(examples).forgotten) == 3
