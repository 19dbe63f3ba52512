"""Models that were saved in format 3 open whole."""

import json

import pytest

from continual_prompts import ContinualModel
from continual_prompts.backbones.patches import POOLINGS

from .. import tiny
from ..write_format_fixtures import ROOT, load_base, predictions_beside_saved

ANSWERS = json.loads((ROOT / "answers.json").read_text())


def load(name):
    return ContinualModel.from_pretrained(load_base(), ROOT / name)


@pytest.mark.parametrize("name", ANSWERS)
def test_it_gives_its_old_answers(name):
    for best, old in predictions_beside_saved(load(name), ANSWERS[name]):
        assert best == pytest.approx(old, abs=2e-3)


@pytest.mark.parametrize("name", [name for name in ANSWERS if name != "inference-only"])
def test_it_knows_its_images_and_keeps_their_class_through_a_further_task(name):
    model = tiny.teach(load(name), [["ibis", "jay"]], epochs=1)
    report = tiny.trainer_for(model).evaluate(tiny.dataset(["cat"], 16))
    assert (report.learned_images, report.accuracy) == (16, 1)


def test_patch_features_keep_their_sizes_on_a_base_wider_than_the_fixtures():
    assert [pooling.size(edge=14, width=768) for pooling in POOLINGS] == [192, 192, 768]
