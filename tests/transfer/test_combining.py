"""Several sites' models in one."""

import copy
import json

import pytest
import torch

from continual_prompts import AutoContinualModel, ContinualModel, combine
from continual_prompts.backbones.lora import mean_lora
from continual_prompts.cli import main

from ..tiny import (
    TASKS,
    dataset,
    files_in,
    make_base,
    make_model,
    pictures,
    probe,
    probe_images,
    save_base,
    teach,
    trainer_for,
    write_folder,
)

HEAP = dataset([name for names in TASKS for name in names], 12, seed=5)["image"][:]


def frozen(*tasks):
    model = make_model("lora", lora_rank=0)
    for task in tasks:
        trainer_for(model).train_task(task)
    return model


def assert_same_classes(model, expected):
    """By the class statistics, which do not depend on the order of the tasks."""
    assert sorted(model.class_names) == sorted(expected.class_names)
    order = [model.label2id[name] for name in expected.class_names]
    own, wanted = (one.state.classifier.main.gaussians for one in (model, expected))
    assert own.counts[order].tolist() == wanted.counts.tolist()
    torch.testing.assert_close(own.class_means()[order], wanted.class_means(), atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=["lora", "rainbow"])
def sites(request):
    return [teach(make_model(request.param), tasks, lora_learning_rate=0.01) for tasks in (TASKS[:1], TASKS[1:])]


def test_frozen_models_combine_exactly_and_classes_of_one_name_join():
    first, second = dataset(["ant", "bee", "cat"]), dataset(["cat", "dog"], seed=1)
    combined = combine([frozen(first), frozen(second)])
    torch.testing.assert_close(probe(combined).argmax(dim=1), probe(frozen(first, second)).argmax(dim=1))
    assert_same_classes(combined, frozen(first, second))
    own, wanted = (one.state.classifier.main.gaussians.whitening for one in (combined, frozen(first, second)))
    torch.testing.assert_close(own, wanted)
    assert combined.task_names == ["task-1", "task-1 (2)"]


def test_what_copies_share_counts_once():
    shared, first, second = (dataset(names) for names in TASKS)
    assert_same_classes(combine([frozen(shared, first), frozen(shared, second)]), frozen(shared, first, second))


def test_images_that_two_sites_learned_in_different_tasks_count_once():
    combined = combine([frozen(dataset(["ant", "bee"], 4)), frozen(dataset(["ant", "bee", "cat"], 6))])
    assert_same_classes(combined, frozen(dataset(["ant", "bee", "cat"], 6)))


@pytest.mark.parametrize("order", [1, -1])
def test_what_one_copy_forgot_relabelled_or_retired_stays_so(order):
    kept = frozen(dataset(TASKS[0]), dataset(TASKS[1]))
    kept.add_examples([(image, "bee") for image in pictures("bee", 2, seed=3)])
    edited = copy.deepcopy(kept)
    edited.forget([pictures("ant")[0], pictures("bee", 1, seed=3)[0]])
    edited.add_examples([(pictures("cat")[0], "bee")])
    edited.retire_class("eel")
    combined = combine([kept, edited][::order])
    assert_same_classes(combined, edited)
    combined.remove_task("task-1")
    edited.remove_task("task-1")
    assert_same_classes(combined, edited)


def corrected():
    model = frozen(dataset(TASKS[0]), dataset(TASKS[1]))
    model.add_examples([(image, name) for name in ("ant", "dog", "hen") for image in pictures(name, 3, seed=3)])
    return model


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.retire_class("hen"),
        lambda model: model.retire_class("ant"),
        lambda model: model.remove_task("task-1"),
        lambda model: model.add_examples([(pictures("ant", 1, seed=3)[0], "bee")]),
        lambda model: model.forget(pictures("hen", 1, seed=3)),
    ],
)
def test_an_edit_of_shared_examples_survives_combining_again(edit):
    site = corrected()
    edited = combine([site, frozen(dataset(TASKS[2]))])
    edit(edited)
    for models in ([site, edited], [edited, site]):
        assert_same_classes(combine(models), edited)


def test_copies_that_each_add_and_correct_count_every_image_once():
    sites, expected = [corrected(), corrected()], corrected()
    for seed, site in enumerate(sites):
        for model in (site, expected):
            model.add_examples([(pictures("ant", 1, seed=10 + seed)[0], "ant"), (pictures("bee")[seed], "cat")])
    counts = [model.state.classifier.main.counts().tolist() for model in (combine(sites), expected)]
    assert counts == 2 * [[11, 4, 8, 9, 6, 3]]


def test_a_task_that_one_copy_undid_comes_back_with_its_examples():
    undone = corrected()
    undone.undo_task()
    assert_same_classes(combine([corrected(), undone]), corrected())


def test_a_model_combined_with_its_copy_needs_no_images_and_answers_as_before(sites):
    torch.testing.assert_close(probe(combine([sites[1], copy.deepcopy(sites[1])])), probe(sites[1]), atol=2e-2, rtol=0)


def test_the_classes_of_adapted_sites_land_where_their_images_now_lie(sites):
    before = [probe(site) for site in sites]
    combined = combine(sites, HEAP)
    assert all(torch.equal(probe(site), logits) for site, logits in zip(sites, before, strict=True))

    def errors(model, names):
        actual = torch.stack([features(combined, pictures(name, 16)).mean(dim=0) for name in names])
        return (model.state.classifier.main.class_means()[[model.label2id[name] for name in names]] - actual).norm()

    for site in sites:
        names = site.state.tasks[-1].class_names  # whose means the site itself knows exactly
        assert errors(combined, names) < 0.6 * errors(site, names)
    assert combined.evaluate(dataset(combined.class_names, seed=7)).accuracy > 0.95


@torch.no_grad()
def features(model, images):
    return torch.nn.functional.normalize(model.predictor.queries(model.preprocess(images)))


def test_a_combined_model_is_an_ordinary_one(sites, tmp_path):
    combined = combine(sites, HEAP)
    combined.save_pretrained(tmp_path)
    model = ContinualModel.from_pretrained(make_base("vit"), tmp_path)
    torch.testing.assert_close(probe(model), probe(combined))
    assert trainer_for(model).plan_task(dataset(["dog"], 16)).images == 0
    teach(model, [["hen", "owl"]])
    model.undo_task()
    torch.testing.assert_close(probe(model), probe(combined))
    assert len(model.forget(pictures("dog", 15)).forgotten) == 15
    assert model.add_examples([(pictures("ant")[0], "bee")]).relabelled
    assert model.predict(pictures("dog", 1, seed=8))[0][0]["label"] == "dog"
    embedded = model.embed(probe_images())
    model.undo_task()
    assert model.class_names == [*TASKS[0], *TASKS[1]]
    torch.testing.assert_close(model.embed(probe_images()), embedded)
    assert set(combine([model, sites[1]], HEAP).class_names) >= set(model.class_names)


def test_the_mean_of_loras_keeps_a_shared_change_whole_and_unrelated_ones_at_their_size():
    def change(lora):
        return lora["lora/x/b"] @ lora["lora/x/a"]

    basis = torch.eye(6)
    first, second = ({"lora/x/a": rows, "lora/x/b": rows.T} for rows in (basis[:2], basis[2:4]))
    same = mean_lora([first, first], [0.3, 0.7])
    torch.testing.assert_close(change(same), change(first))
    assert len(same["lora/x/a"]) == 2
    torch.testing.assert_close(
        change(mean_lora([first, second], [0.5, 0.5])), (change(first) + change(second)) / 2**0.5
    )


def test_sites_that_adapted_differently_need_images(sites):
    with pytest.raises(ValueError, match="unlabelled images"):
        combine(sites)
    with pytest.raises(ValueError, match="at least 32 different images, not 1"):
        combine(sites, 40 * HEAP[:1])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda: make_model("lora", make_base("vit", seed=1), lora_rank=0), "other weights"),
        (lambda: make_model("lora", lora_rank=0, image_size=8), "image_size: 16 and 8"),
        (lambda: make_model("simplecil", classifier="gaussian"), "method: 'lora' and 'simplecil'"),
    ],
)
def test_models_that_do_not_fit_are_refused(other, cause):
    with pytest.raises(ValueError, match=cause):
        combine([frozen(dataset(TASKS[0])), teach(other(), TASKS[1:2])])


def test_other_classifiers_are_refused():
    gaussian, ridge = (teach(make_model("simplecil", classifier=name)) for name in ("gaussian", "statistics"))
    with pytest.raises(ValueError, match="classifier: 'gaussian' and 'statistics'"):
        combine([gaussian, ridge])
    with pytest.raises(ValueError, match='"statistics", cannot be combined'):
        combine([ridge, ridge])


def test_a_name_with_two_meanings_is_refused_and_so_is_a_class_with_two_names():
    numbered = [
        [(image, str(label)) for label, name in enumerate(names) for image in pictures(name)] for names in TASKS
    ]
    models = [frozen(numbered[0]), frozen(numbered[1])]
    with pytest.raises(ValueError, match="two meanings"):
        combine(models)
    assert combine(models, same_classes=True).class_names == ["0", "1", "2"]
    renamed = copy.deepcopy(models[0])
    renamed.rename_class("0", "ant")
    with pytest.raises(ValueError, match="'0' in one model and 'ant' in another"):
        combine([models[0], renamed])
    with pytest.raises(ValueError, match="differ only in case"):
        combine([renamed, frozen(dataset(["Ant", "fox"]))])


def test_the_command_writes_only_a_new_folder_and_nothing_if_it_refuses(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base = save_base("vit", tmp_path / "base")
    for site, names in zip("ab", TASKS, strict=False):
        write_folder(tmp_path / "photos" / site, names, 16)
        assert main(["learn", site, f"photos/{site}", "--base", base, "--method", "lora", "--epochs", "2"]) == 0
    sources = files_in(tmp_path / "a")
    assert main(["combine", "both", "a", "b"]) == main(["combine", "a", "a", "b", "--images", "photos"]) == 1
    assert not (tmp_path / "both").exists()
    capsys.readouterr()
    assert main(["combine", "both", "a", "b", "--images", "photos", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["classes"] == 5
    assert AutoContinualModel.from_pretrained("both").class_names == [*TASKS[0], *TASKS[1]]
    assert files_in(tmp_path / "a") == sources
