"""A model that lives for years: classes return, are renamed, merged and retired, and tasks are undone."""

import copy
import json
import uuid
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset, concatenate_datasets
from torch.testing import assert_close

from continual_prompts import ContinualModel
from continual_prompts.cli import main
from continual_prompts.predicting.predictor import Predictor

from .. import tiny
from ..tiny import TASKS, dataset, files_in, probe, teach, trainer_for

VARIANTS = tiny.variants()
CLASSIFIERS = ["rainbow", "rainbow-paper", "protps", "protps-paper"]


@cache
def stages(variant):
    """A model after its first task, and after its second."""
    method, settings = VARIANTS[variant]
    first = teach(tiny.make_model(method, **settings), TASKS[:1], epochs=1)
    return first, teach(copy.deepcopy(first), TASKS[1:2], epochs=1)


def taught(variant="rainbow", tasks=2):
    return copy.deepcopy(stages(variant)[tasks - 1])


def load(place, variant="rainbow"):
    return ContinualModel.from_pretrained(tiny.make_base(tiny.kind_for(VARIANTS[variant][0])), place)


def tensor_files(model):
    return model.bundle().contents


def labelled(label, look, count=6, seed=0):
    """Pictures that look like `look`, under another name."""
    return Dataset.from_dict({"image": tiny.pictures(look, count, seed), "label": [label] * count})


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_method_renames_merges_retires_and_learns_on(variant, tmp_path):
    model = taught(variant)
    logits, task_files = probe(model), {path for path in tensor_files(model) if path.startswith("tasks/")}
    model.rename_class("ant", "emmet")
    assert torch.equal(probe(model), logits) and task_files <= tensor_files(model).keys()
    model.rename_class("eel", "bee")
    model.retire_class("cat")
    assert model.class_names == ["emmet", "bee", "dog"]
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, variant)
    assert torch.equal(probe(loaded), probe(model)) and probe(model).shape[1] == 3
    teach(loaded, [["bee", "cat"]], epochs=1)
    assert loaded.class_names == ["emmet", "bee", "dog", "cat"]
    assert probe(loaded).shape[1] == 4 and probe(loaded).isfinite().all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_method_undoes_exactly(variant, tmp_path):
    model, (first, second) = taught(variant), stages(variant)
    model.save_pretrained(tmp_path)
    for one in (model, load(tmp_path, variant)):
        one.undo_task()
        assert tensor_files(one) == tensor_files(first) and torch.equal(probe(one), probe(first))
    assert torch.equal(probe(teach(one, TASKS[1:2], epochs=1)), probe(second))


# Renaming, merging and retiring


@pytest.mark.parametrize("variant", ["simplecil", "simplecil-statistics", "ranpac"])
@pytest.mark.parametrize(("old", "new"), [("cat", "ant"), ("eel", "bee"), ("ant", "dog")])
def test_merged_classes_are_as_if_they_had_always_been_one(variant, old, new):
    merged, (method, settings) = taught(variant), VARIANTS[variant]
    merged.rename_class(old, new)
    always = tiny.make_model(method, **settings)
    for names in TASKS[:2]:
        parts = [labelled(new if name == old else name, name) for name in names]
        trainer_for(always).train_task(concatenate_datasets(parts), same_classes=True)
    expected = probe(always)[:, [always.class_names.index(name) for name in merged.class_names]]
    assert_close(F.normalize(probe(merged)), F.normalize(expected))  # the scores' calibration is not fitted again


@pytest.mark.parametrize("variant", ["simplecil", "rainbow-paper", "protps-paper"])
def test_retiring_leaves_the_other_logits_of_a_methods_own_classifier(variant):
    model = taught(variant)
    model.retire_class("bee")
    before = probe(taught(variant))
    rows = before.argmax(dim=1) != 1 if variant == "protps-paper" else slice(None)  # bee's prompt went with it
    assert_close(probe(model)[rows], before[rows][:, [0, 2, 3, 4]])


@pytest.mark.parametrize("variant", ["protps", "coop", "attriclip", "zero-shot"])
def test_a_retired_name_leaves_the_tensors(variant):
    def holds(rows):
        saved = [row.tolist() for tensor in tiny.saved_tensors(model) if tensor.ndim == 2 for row in tensor]
        return [row.tolist() in saved for row in rows]

    model = taught(variant)
    groups = (model.state.task_tensors[0], model.state.shared)
    rows = [group[name][1] for group in groups for name in ("tokens", "text_features") if name in group]
    assert rows and all(holds(rows))
    model.retire_class("bee")
    assert not any(holds(rows))


def test_a_retired_class_is_not_evaluated_and_can_be_taught_again():
    model, held_out = taught(), dataset(TASKS[0] + TASKS[1], seed=1)
    trainer = trainer_for(model)
    for name in TASKS[1]:
        model.retire_class(name)
    report = trainer.evaluate(held_out)
    assert (report.unknown_classes, report.per_task) == (TASKS[1], {"task-1": 1})
    assert trainer.train_task(dataset(TASKS[1], seed=2)).new_classes == TASKS[1]
    assert trainer.evaluate(held_out).per_task == {"task-1": 1, "task-3": 1}


@pytest.mark.parametrize("variant", ["simplecil-statistics", "simplecil-gaussian", "ranpac"])
def test_retired_images_do_not_count_against_a_class_that_is_taught_again(variant):
    method, settings = VARIANTS[variant]
    trainer = trainer_for(model := tiny.make_model(method, **settings))
    trainer.train_task(dataset(TASKS[0], count=60))
    model.retire_class("cat")
    trainer.train_task(dataset(["cat"], count=2, seed=2))
    held_out = model(model.preprocess(tiny.pictures("cat", seed=1))).logits.softmax(dim=1)
    assert held_out[:, 2].min() > 0.9


def test_the_old_name_leaves_the_files(tmp_path):
    model = taught()
    model.rename_class("dog", "hound")
    model.retire_class("eel")
    model.save_pretrained(tmp_path)
    text = (tmp_path / "continual_config.json").read_text() + (tmp_path / "README.md").read_text()
    assert "hound" in text and "dog" not in text and "eel" not in text


@pytest.mark.parametrize(
    ("name", "new_name", "complaint"),
    [("ants", "emmet", "ants"), ("ant", " ", "1 to 255 characters"), ("ant", "Bee", "differ only in case")],
)
def test_a_refused_rename_changes_nothing(name, new_name, complaint):
    model = taught()
    with pytest.raises(ValueError, match=complaint):
        model.rename_class(name, new_name)
    assert model.bundle() == taught().bundle()


def test_a_class_may_change_its_own_case():
    model = taught()
    model.rename_class(" ant", "Ant ")
    assert model.class_names[0] == "Ant"


def test_the_only_class_cannot_be_retired():
    with pytest.raises(ValueError, match="only class"):
        teach(tiny.make_model("simplecil"), [["ant"]]).retire_class("ant")


@pytest.mark.parametrize("change", ["rename_class ant emmet", "retire_class ant", "undo_task"])
def test_nothing_changes_during_a_task(change):
    model, (method, *names) = taught("simplecil"), change.split()
    model.begin_task(dataset(TASKS[2]))
    with pytest.raises(RuntimeError, match="is open"):
        getattr(model, method)(*names)


# Undoing


def test_undoing_keeps_what_was_renamed_and_retired_since(tmp_path):
    model, expected = taught(), taught(tasks=1)
    for one in (model, expected):
        one.rename_class("ant", "dog")
        one.rename_class("cat", "dog")
        one.retire_class("bee")
    model.retire_class("eel")
    model.save_pretrained(tmp_path)
    (model := load(tmp_path)).undo_task()
    assert model.class_names == ["dog"] and tensor_files(model) == tensor_files(expected)


@pytest.mark.parametrize("variant", [*CLASSIFIERS, "ranpac"])
def test_undoing_may_leave_only_retired_classes(variant, tmp_path):
    model = taught(variant)
    for name in TASKS[0]:
        model.retire_class(name)
    model.undo_task()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="knows no classes"):
        probe(model)
    logits = probe(teach(load(tmp_path, variant), TASKS[2:], epochs=1))
    assert logits.shape[1] == 2 and logits.isfinite().all()


def test_only_one_step_back_is_kept():
    model = teach(taught("simplecil"), TASKS[2:])
    model.undo_task()
    with pytest.raises(ValueError, match="task-2 cannot be undone"):
        model.undo_task()


def test_undoing_the_first_task_gives_a_new_model():
    model = taught(tasks=1)
    model.undo_task()
    with pytest.raises(ValueError, match="no task to undo"):
        model.undo_task()
    assert tensor_files(teach(model, TASKS[2:])) == tensor_files(teach(tiny.make_model(), TASKS[2:]))


def test_evaluation_forgets_the_features_of_an_undone_task(monkeypatch):
    model, held_out = taught(tasks=1), dataset(TASKS[0], seed=1)
    trainer, model.config.second_pass_threshold = trainer_for(model), 1  # which puts every image under the prompt
    trainer.evaluate(held_out)
    model.undo_task()
    trainer.train_task(dataset(TASKS[0], seed=2))
    expected = model(model.preprocess(held_out[:]["image"])).logits
    answer, seen = Predictor.answer, []
    monkeypatch.setattr(Predictor, "answer", lambda *arguments: seen.append(answer(*arguments)) or seen[-1])
    trainer.evaluate(held_out)
    assert_close(torch.cat([batch.logits for batch in seen]), expected, atol=1e-4, rtol=1e-4)


def test_undoing_from_the_hub_fetches_only_the_earlier_files(hub):
    repo, model = f"me/model-{uuid.uuid4().hex}", taught()
    model.push_to_hub(repo)
    loaded = load(repo)
    hub.downloaded.clear()
    loaded.undo_task()
    loaded.push_to_hub(repo)
    earlier = tensor_files(taught(tasks=1))
    fetched = {path for path in hub.downloaded if path.endswith(".safetensors")}
    assert fetched == {path for path in earlier if not path.startswith("tasks/")}
    assert {path for path in hub.head(repo)[1] if path.endswith(".safetensors")} == earlier.keys()
    assert torch.equal(probe(teach(load(repo), TASKS[1:2], epochs=1)), probe(model))


def test_merging_from_the_hub_equals_merging_at_home():
    repo, model = f"me/model-{uuid.uuid4().hex}", taught()
    model.push_to_hub(repo)
    loaded = load(repo)
    for one in (model, loaded):
        one.rename_class("cat", "ant")
    assert tensor_files(loaded) == tensor_files(model)


# Saving

CHANGES = {
    "rename": lambda model: model.rename_class("ant", "emmet"),
    "merge": lambda model: model.rename_class("ant", "bee"),
    "retire": lambda model: model.retire_class("ant"),
    "undo": lambda model: model.undo_task(),
    "learn": lambda model: teach(model, TASKS[2:]),
}


def test_each_change_saves_over_the_models_own_folder(tmp_path):
    for name, change in CHANGES.items():
        model, own, fresh = taught("ranpac"), tmp_path / name / "own/model", tmp_path / name / "fresh/model"
        model.save_pretrained(own)
        change(model)
        model.save_pretrained(own)
        model.save_pretrained(fresh)
        assert files_in(own) == files_in(fresh)


@pytest.mark.parametrize("theirs", CHANGES)
def test_of_two_people_who_diverge_the_second_is_refused(theirs, tmp_path):
    CHANGES[theirs](model := taught("simplecil"))
    model.save_pretrained(tmp_path)
    saved = files_in(tmp_path)
    for ours in [lambda model: None, *(change for name, change in CHANGES.items() if name != theirs)]:
        ours(model := taught("simplecil"))
        with pytest.raises(FileExistsError, match="Load the model from there"):
            model.save_pretrained(tmp_path)
    assert files_in(tmp_path) == saved


def test_the_commands(tmp_path, monkeypatch, capsys, base_folders):
    def run(line, status=0):
        assert main(line.split()) == status
        return capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    for folder, names in zip(("spring", "autumn"), TASKS, strict=False):
        tiny.write_folder(tmp_path / folder, names)
        run(f"learn model {folder} --name {folder} --base {base_folders['vit']} --epochs 1")
    assert run("rename model ant emmet").out == "Renamed 'ant' to 'emmet'. model has 5 class(es) from 2 task(s).\n"
    assert run("rename model eel bee").out.startswith("Merged 'eel' into 'bee'. model has 4 class(es)")
    assert run("retire model cat --format csv").out.split() == ["class", "emmet", "bee", "dog"]
    assert json.loads(run("undo model --format json").out) == {
        "class_names": ["emmet", "bee"],
        "task_names": ["spring"],
    }
    assert json.loads(run("info model --format json").out)["class_names"] == ["emmet", "bee"]
    saved = files_in(tmp_path / "model")
    assert "cat" in run("retire model cat", status=1).err and files_in(tmp_path / "model") == saved
    assert "holds no saved model" in run("undo modle", status=1).err and not (tmp_path / "modle").exists()
    assert "4 class(es) from 2 task(s)" in run("learn model autumn --name autumn --epochs 1").out


# Returning classes


@pytest.mark.parametrize("variant", CLASSIFIERS)
def test_a_class_gains_a_new_domain_and_keeps_the_old(variant):
    def by_night(counts, seed):
        return concatenate_datasets([labelled(name, f"{name} by night", count, seed) for name, count in counts.items()])

    method, settings = VARIANTS[variant]
    model = tiny.make_model(method, **settings)
    trainer = trainer_for(model, epochs=20 if variant == "rainbow-paper" else 4)  # its head starts from zero
    day, night = dataset(TASKS[0], seed=1), by_night({"ant": 6, "bee": 6, "cat": 6}, seed=1)
    trainer.train_task(dataset(TASKS[0]))
    assert trainer.evaluate(night).accuracy < 0.5
    report = trainer.train_task(
        by_night({"ant": 12, "bee": 4, "cat": 2, "owl": 1}, seed=0), same_classes=True
    )  # a long tail
    assert (report.returning_classes, report.new_classes) == (TASKS[0], ["owl"])
    assert model.class_names == [*TASKS[0], "owl"] and probe(model).shape[1] == 4
    assert trainer.evaluate(night).accuracy > 0.75 and trainer.evaluate(day).accuracy > 0.75
