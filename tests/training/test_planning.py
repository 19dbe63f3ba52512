"""A task is planned once, and can be compared with the model before it."""

import pickle

import pytest

from continual_prompts import DropError
from continual_prompts.state import known_images

from .. import tiny
from ..editing.test_corrections import learned, pairs
from ..tiny import TASKS, trainer_for


@pytest.fixture
def model():
    return learned([pairs(TASKS[0])])


def test_a_plan_tells_what_is_new_and_is_not_worked_out_again(model, monkeypatch):
    trainer = trainer_for(model)
    plan = trainer.plan_task(pairs(["ant", "dog"]) + pairs(["bee"], 2, seed=1))
    assert (plan.new_classes, plan.returning_classes, plan.images, plan.known_images) == (["dog"], ["bee"], 8, 6)
    assert model.task_names == ["task-1"]
    monkeypatch.delattr(known_images, "new_among")
    assert trainer.train_task(plan).images == 8


def test_a_plan_from_before_a_change_is_made_again(model):
    trainer = trainer_for(model)
    plan = trainer.plan_task(pairs(["dog"]))
    trainer.train_task(plan)
    assert (trainer.train_task(plan).images, model.state.classifier.main.counts().tolist()) == (0, [6, 6, 6, 6])


def test_a_task_that_costs_too_much_leaves_the_model_as_it_was(model):
    held_out = pairs(TASKS[0], 12, seed=1)
    wasps = [(image, "wasp") for image, name in held_out if name == "bee"]
    before = model.bundle()
    with pytest.raises(DropError, match="'bee' would lose") as refusal:
        trainer_for(model).train_task(wasps, validation=held_out, max_drop=5)
    assert model.bundle() == before
    validation = trainer_for(model).train_task(wasps, validation=held_out, max_drop=100).validation
    right = sum(best["label"] == "bee" for (best,) in model.predict([image for image, _ in wasps]))
    assert validation == pickle.loads(pickle.dumps(refusal.value)).report.validation
    assert validation.changes == pytest.approx({"bee": 100 * (right / 12 - 1), "ant": 0, "cat": 0})
    with pytest.raises(ValueError, match="needs --validation"):
        trainer_for(model).train_task(pairs(["dog"]), max_drop=5)


def test_a_model_measures_itself_without_a_trainer(model):
    held_out = pairs(TASKS[0], 12, seed=1)
    assert model.evaluate(held_out) == trainer_for(model).evaluate(held_out)
    assert model.calibrate(held_out, 0.1).threshold == model.threshold
    (suspect,) = model.suspect_labels([(tiny.pictures("ant", 1, seed=7)[0], "dog"), *pairs(["dog"], 12)])
    assert (suspect.row, suspect.suggestion, model.task_names) == (0, "ant", ["task-1"])
