"""A model on another base."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModel

from continual_prompts import AutoContinualModel, ContinualModel, TrainingConfig
from continual_prompts.cli import main
from continual_prompts.transfer.moving import corrected_labels

from ..tiny import (
    TASKS,
    dataset,
    files_in,
    make_base,
    make_model,
    make_processor,
    pictures,
    probe,
    save_base,
    teach,
    trainer_for,
    write_folder,
)

NAMES = [*TASKS[0], *TASKS[1]]


def moved(model, names=NAMES, **settings):
    images = dataset(names, 10, seed=5)["image"][:]
    return model.move_to(
        make_base("dinov2"), images, processor=make_processor(), config=TrainingConfig(epochs=1), **settings
    )


@pytest.fixture(scope="module")
def source():
    return teach(make_model())


@pytest.mark.parametrize("settings", [{}, {"adapt_every_task": False}, {"classifier": "statistics"}])
def test_the_new_base_knows_every_class_and_the_source_stays(settings):
    model = teach(make_model(**settings))
    before = probe(model)
    new = moved(model, image_size=24)
    assert (new.class_names, new.task_names, new.config.image_size) == (NAMES, model.task_names, 24)
    assert new.evaluate(dataset(NAMES, seed=7)).accuracy > 0.95
    assert not new.barely_shown_classes
    assert torch.equal(probe(model), before)


def test_a_class_that_the_images_lack_is_kept_and_named_until_it_gets_examples(source, caplog, tmp_path):
    moved(source, NAMES[1:]).save_pretrained(tmp_path)
    new = ContinualModel.from_pretrained(make_base("dinov2"), tmp_path)
    assert "hardly show 1 class(es): 'ant'" in caplog.text
    assert (new.class_names, new.barely_shown_classes) == (NAMES, ["ant"])
    new.add_examples([(image, "ant") for image in pictures("ant", 12, seed=6)])
    assert not new.barely_shown_classes
    assert new.state.classifier.main.counts()[0] == 6 + 12  # so the examples outweigh the guess
    assert new.predict(pictures("ant", 1, seed=7))[0][0]["label"] == "ant"


def test_images_of_unknown_things_teach_no_class(source):
    new = moved(source, [*NAMES, "fox", "gnu"])
    known, unknown = ([top[0]["distance"] for top in new.predict(pictures(name, seed=7))] for name in ("ant", "fox"))
    assert min(unknown) > 3 * max(known)


def test_a_moved_model_is_an_ordinary_one(source, tmp_path):
    moved(source).save_pretrained(tmp_path)
    model = ContinualModel.from_pretrained(make_base("dinov2"), tmp_path)
    assert trainer_for(model).plan_task(dataset(["dog"], 16)).images == 0
    teach(model, TASKS[2:])
    assert model.forget(pictures("dog", 16)).removed_classes == ["dog"]
    model.remove_task("task-1")
    assert model.evaluate(dataset(["eel", "fox", "gnu"], seed=7)).accuracy == 1


def test_a_calibrated_ridge_model_still_gives_labels_and_says_that_it_needs_calibrating(caplog):
    model = teach(make_model(classifier="statistics"))
    model.calibrate(dataset(NAMES, 12, seed=2), max_error=0.2)
    new = moved(model)
    assert new.needs_calibrating and "Calibrate it again" in caplog.text
    answers = new.predict([*dataset(NAMES, seed=7)["image"], *pictures("fox", 1)], threshold=0.01)
    assert sum(best["label"] is not None for (best,) in answers) >= 24 and answers[-1][0]["label"] is None


def test_undoing_a_moved_task_takes_its_part_out_of_a_returning_classes_mean():
    model = teach(make_model("lora", lora_rank=0))
    trainer_for(model).train_task([(image, "ant") for image in pictures("fox")], same_classes=True)
    new = moved(model, [*NAMES, "fox"])

    def error():
        ants = torch.nn.functional.normalize(new.predictor.queries(new.preprocess(pictures("ant"))))
        return (new.state.classifier.main.class_means()[0] - ants.mean(dim=0)).norm()

    before = error()
    new.undo_task()
    assert error() < before / 2


def test_a_model_of_format_1_moves_and_can_then_be_corrected():
    fixtures = Path(__file__).parents[1] / "format_1"
    model = ContinualModel.from_pretrained(AutoModel.from_pretrained(fixtures / "base"), fixtures / "rainbow")
    new = moved(model, model.class_names)
    new.add_examples([(pictures("owl")[0], "owl")])
    assert new.class_names == [*model.class_names, "owl"]


def test_neighbours_correct_an_unsure_answer_and_not_a_sure_one():
    features = torch.eye(2).repeat_interleave(8, dim=0) + torch.linspace(0, 0.01, 16).unsqueeze(1)
    scores = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).repeat_interleave(8, dim=0)
    scores[0] = torch.tensor([0.3, 0.7])
    scores[15] = torch.tensor([1.0, 0.0])
    assert corrected_labels(scores, features).tolist() == 8 * [0] + 7 * [1] + [0]


def test_what_cannot_move_is_refused(source):
    with pytest.raises(ValueError, match="keeps no class statistics"):
        moved(teach(make_model("simplecil")))
    with pytest.raises(ValueError, match="no classes yet"):
        moved(make_model())
    with pytest.raises(ValueError, match="Only 0 of the 20 images"):
        moved(source, ["fox", "gnu"])


def test_the_command_names_the_classes_that_it_hardly_saw(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    old, new = (save_base(kind, tmp_path / kind) for kind in ("vit", "siglip"))
    write_folder(tmp_path / "photos", NAMES, 16)
    write_folder(tmp_path / "heap", NAMES[1:], 10, seed=5)
    assert main(["learn", "old", "photos", "--base", old, "--epochs", "1"]) == 0
    source = files_in(tmp_path / "old")
    assert main(["move", "old", "old", "--base", new, "--images", "heap"]) == 1
    capsys.readouterr()
    assert main(["move", "old", "new", "--base", new, "--images", "heap", "--epochs", "1", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["barely_shown_classes"] == ["ant"]
    assert AutoContinualModel.from_pretrained("new").method.backbone.name == new
    assert files_in(tmp_path / "old") == source
