"""A known name that is used for other things."""

import pytest
from PIL import ImageEnhance

from .. import tiny
from ..editing.test_corrections import learned, pairs
from ..tiny import TASKS, trainer_for


def numbered(names, seed=0):
    return [(image, names.index(name)) for image, name in pairs(names, 8, seed)]


@pytest.mark.parametrize("classifier", ["gaussian", "statistics", "paper"])
def test_numbering_from_0_again_is_refused_unless_it_is_meant(classifier):
    model = learned([numbered(["ant", "bee", "cat", "fox"])], method="simplecil", classifier=classifier)
    others = numbered(["dog", "eel", "gnu", "hen"])
    for learn in (trainer_for(model).train_task, model.begin_task):
        with pytest.raises(ValueError, match=r"images of '\d'.*same_classes=True"):
            learn(others)
    assert model.task_names == ["task-1"]
    assert trainer_for(model).train_task(others, same_classes=True).returning_classes == ["0", "1", "2", "3"]


def test_one_reused_name_among_returning_classes_is_named():
    model = learned([pairs(TASKS[0] + TASKS[1])])
    data = pairs(["ant", "bee", "cat", "dog"], seed=1) + [(image, "eel") for image in tiny.pictures("ant", seed=2)]
    with pytest.raises(ValueError, match="images of 'eel' do not"):
        trainer_for(model).train_task(data)


def test_a_dimmer_camera_is_no_reuse():
    model = learned([pairs(TASKS[0] + TASKS[1])])
    dimmer = [(ImageEnhance.Brightness(image).enhance(0.93), name) for image, name in pairs(TASKS[0], seed=1)]
    assert trainer_for(model).train_task(dimmer).returning_classes == TASKS[0]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_few_numbered_classes_are_judged_by_their_distance(count):
    model = learned([numbered(TASKS[0][:count])])
    for others in (["dog", "eel", "gnu"], ["gnu", "hen", "fox"]):
        with pytest.raises(ValueError, match="same_classes=True"):
            trainer_for(model).train_task(numbered(others[:count]))
    assert trainer_for(model).train_task(numbered(TASKS[0][:count], seed=1)).images == 8 * count
