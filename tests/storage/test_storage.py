import contextlib
import errno
import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from torch.testing import assert_close
from transformers import AutoModel

from continual_prompts import AutoContinualModel, ContinualModel, load_images
from continual_prompts.cli import main
from continual_prompts.storage.state_files import load_state

from .. import tiny
from ..tiny import TASKS, edit_manifest, files_in, probe, teach

FORMAT_1 = Path(__file__).parents[1] / "format_1"
FORMAT_1_METHODS = list(json.loads((FORMAT_1 / "logits.json").read_text()))


@pytest.fixture
def model(base_folders):
    return teach(tiny.first_task_model(base=AutoModel.from_pretrained(base_folders["vit"])), TASKS[:1])


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def fail_at_call(number, monkeypatch, on_failure):
    """Make the `number`th change to the disk fail, as a full disk would."""
    calls = []

    def failing(original):
        def call(*arguments, **options):
            calls.append(original)
            if len(calls) == number:
                on_failure()
                raise OSError(errno.ENOSPC, "No space left on device")
            return original(*arguments, **options)

        return call

    for name in ("fsync", "replace", "unlink"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    return calls


@pytest.mark.parametrize("first_save", [False, True])
def test_a_kill_or_a_full_disk_at_any_point_leaves_the_old_model_or_the_new(
    first_save, model, folder, tmp_path, monkeypatch
):
    old, outcomes = probe(model), set()
    new = probe(teach(model, TASKS[1:2]))
    model.save_pretrained(tmp_path / "clean" / "model")
    for number in range(1, 100):
        full, killed = tmp_path / f"full-{number}" / "model", tmp_path / f"killed-{number}" / "model"
        full.mkdir(parents=True) if first_save else shutil.copytree(folder, full)
        with monkeypatch.context() as patch:
            # The copy is the folder as a kill would leave it, before any of our clean-up.
            calls = fail_at_call(number, patch, lambda full=full, killed=killed: shutil.copytree(full, killed))
            with contextlib.suppress(OSError):
                model.save_pretrained(full)
        if len(calls) < number:
            break
        for place in (full, killed):
            if first_save and not (place / "continual_config.json").exists():
                outcomes.add("old")
            else:
                logits = probe(AutoContinualModel.from_pretrained(place))
                assert torch.equal(logits, old) or torch.equal(logits, new)
                outcomes.add("old" if torch.equal(logits, old) else "new")
            model.save_pretrained(place)
            assert files_in(place) == files_in(tmp_path / "clean" / "model")
            assert not list(place.rglob("*.partial"))
    assert outcomes == {"old", "new"} and number > 15


@pytest.mark.parametrize("name", ["README.md", "model.safetensors", "tasks/todo.txt", "tasks"])
def test_saving_never_overwrites_something_else(name, model, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="holds something else"):
        model.save_pretrained(tmp_path)
    assert files_in(tmp_path) == {name: b"mine"}


def test_saving_never_loses_a_task(model, folder):
    teach(AutoContinualModel.from_pretrained(folder), TASKS[1:2]).save_pretrained(folder)
    before = files_in(folder)
    for behind in (lambda: model, lambda: teach(model, TASKS[2:])):
        with pytest.raises(FileExistsError, match="task-2"):
            behind().save_pretrained(folder)
    with pytest.raises(FileExistsError, match="another model"):
        teach(tiny.make_model("simplecil")).save_pretrained(folder)
    assert files_in(folder) == before


def test_peoples_own_files_and_words_in_the_folder_are_kept(model, folder):
    (folder / "shared-notes.safetensors").write_text("mine")
    (folder / "README.md").write_text((folder / "README.md").read_text() + "\nAsk the lab first.\n")
    teach(model, TASKS[1:2]).save_pretrained(folder)
    card = (folder / "README.md").read_text()
    assert card.endswith("Ask the lab first.\n") and card.count("task-1") == card.count("task-2") == 1
    assert (folder / "shared-notes.safetensors").read_text() == "mine"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda manifest: manifest.update(format_version=4, tasks=7), "format 4, newer.*Upgrade"),
        (lambda manifest: manifest["shared"].update(path="../shared-0123456789abcdef.safetensors"), "not a name"),
        (lambda manifest: manifest["training"].update(path="/somewhere/else"), "not a name"),
        (lambda manifest: manifest.update(method="this.s"), "method was edited"),
        (lambda manifest: manifest["base"].update(architecture="BertModel"), "no supported architecture"),
        (lambda manifest: manifest["config"].update(prompt_lenght=2), "Did you mean 'prompt_length'"),
        (lambda manifest: manifest["config"].update(classifier="paper"), "config.classifier was edited"),
        (lambda manifest: manifest["config"].update(projection_size=8), "config.projection_size was edited"),
        (lambda manifest: manifest["config"].pop("priors"), "config.priors was edited"),
        (lambda manifest: manifest["preprocessing"].update(mean=[0.5] * 3), "preprocessing.mean was edited"),
        (lambda manifest: manifest.update(format_version=1), "damaged"),
        (lambda manifest: manifest["preprocessing"].update(size=10**6), "preprocessing.size was edited"),
        (lambda manifest: manifest.update(format_version=2), "damaged: It has bgr"),
        (lambda manifest: manifest.update(format_version=0), "damaged: format_version must be"),
        (lambda manifest: manifest.update(tasks=7), "damaged"),
        (lambda manifest: manifest.update(config=[]), "damaged"),
        (lambda manifest: manifest["statistics"].append(None), "damaged: statistics must have"),
        (lambda manifest: manifest.pop("tasks"), "damaged: tasks is missing"),
        (lambda manifest: manifest["tasks"][0]["classes"].pop(), "damaged"),
        (lambda manifest: manifest["tasks"].clear(), "damaged"),
    ],
)
def test_a_config_that_is_newer_or_tampered_with_is_refused(edit, message, folder):
    edit_manifest(folder, edit)
    with pytest.raises(ValueError, match=message):
        AutoContinualModel.from_pretrained(folder)


def test_json_that_another_program_rewrote_opens_and_adjustable_settings_may_be_edited(model, folder):
    path = folder / "continual_config.json"
    path.write_text(
        json.dumps(json.loads(path.read_text()), sort_keys=True).replace('"gate_rate": 3.0', '"gate_rate": 3')
    )
    assert torch.equal(probe(AutoContinualModel.from_pretrained(folder)), probe(model))
    edit_manifest(folder, lambda manifest: manifest["config"].update(second_pass_threshold=0))
    assert AutoContinualModel.from_pretrained(folder).config.second_pass_threshold == 0


def test_tasks_that_were_given_one_name_in_the_json_keep_their_files(model, folder):
    teach(model, TASKS[1:2]).save_pretrained(folder)
    edit_manifest(folder, lambda manifest: manifest["tasks"][1].update(name="task-1"))
    AutoContinualModel.from_pretrained(folder).save_pretrained(folder)
    assert AutoContinualModel.from_pretrained(folder).bundle().contents == model.bundle().contents


def test_a_copy_that_lacks_its_json_is_refused_and_loses_nothing(model, folder, tmp_path, base_folders, capsys):
    for name in ("continual_config.json", "README.md"):
        (folder / name).unlink()
    before, data = files_in(folder), tiny.write_folder(tmp_path / "data", TASKS[1])
    assert main(["learn", str(folder), str(data), "--base", base_folders["vit"]]) == 1
    assert "without its continual_config.json" in capsys.readouterr().err
    with pytest.raises(FileExistsError, match="unfinished copy"):
        model.save_pretrained(folder)
    assert files_in(folder) == before


def test_a_full_disk_names_the_file(model, tmp_path, monkeypatch):
    fail_at_call(1, monkeypatch, lambda: None)
    with pytest.raises(OSError, match=f"Cannot write {tmp_path}.*No space left") as error:
        model.save_pretrained(tmp_path)
    assert error.value.errno == errno.ENOSPC


def test_a_save_succeeds_while_readers_hold_files_as_on_windows(model, folder, monkeypatch, caplog):
    """There, an open file can be neither replaced nor deleted."""
    stale = [path.name for path in folder.glob("shared-*")]
    waits = dict.fromkeys([*stale, "README.md"], 10**6) | {"continual_config.json": 3}

    def sharing(original):
        def call(*paths):
            if waits.get(name := Path(paths[-1]).name):
                waits[name] -= 1
                raise PermissionError(errno.EACCES, "Access is denied")
            return original(*paths)

        return call

    teach(model, TASKS[1:])
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", lambda seconds: None)
        for name in ("replace", "unlink"):
            patch.setattr(os, name, sharing(getattr(os, name)))
        model.save_pretrained(folder)
    assert torch.equal(probe(AutoContinualModel.from_pretrained(folder)), probe(model))
    assert all(f"{name} is in use" in caplog.text for name in [*stale, "README.md"])
    model.save_pretrained(folder)
    assert not any((folder / name).exists() for name in stale) and "task-3" in (folder / "README.md").read_text()


def test_a_file_system_without_locks_is_named(model, tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    with pytest.raises(OSError, match=r"file system without locks.*local disk"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("pattern", ["shared-*", "tasks/*", "*.json"])
def test_a_git_lfs_pointer_is_named(pattern, folder):
    for path in folder.glob(pattern):
        path.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n")
    with pytest.raises(ValueError, match=r"Git LFS pointer.*git lfs pull"):
        AutoContinualModel.from_pretrained(folder)


def test_a_base_that_moved_is_named_and_can_be_given(tmp_path):
    model = teach(
        tiny.first_task_model(base=AutoModel.from_pretrained(tiny.save_base("vit", tmp_path / "old"))), TASKS[:1]
    )
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(FileNotFoundError, match="old, which is gone"):
        AutoContinualModel.from_pretrained(tmp_path / "model")
    for name, flags in {"told": ["--base", str(tmp_path / "new")], "untold": []}.items():
        assert main(["export", str(tmp_path / "model"), str(tmp_path / name), "--inference-only", *flags]) == 0
    assert_close(probe(AutoContinualModel.from_pretrained(tmp_path / "told")), probe(model))
    moved = ContinualModel.from_pretrained(AutoModel.from_pretrained(tmp_path / "new"), tmp_path / "model")
    moved.save_pretrained(tmp_path / "model")
    assert_close(probe(AutoContinualModel.from_pretrained(tmp_path / "model")), probe(model))


def test_the_card_keeps_names_as_text_and_its_example_runs(model, tmp_path, monkeypatch, capsys):
    names = ["<img src=x>", "a|b", "[link](http://x.y)", "*a* _b_ `c`", "maple_tree", "&amp; \\", "~~x~~ <!--"]
    trainer = tiny.trainer_for(model)
    trainer.train_task(load_images(tiny.dataset(names, 2), label_column="label"), name="# <b>")
    accuracy = trainer.evaluate(tiny.dataset(TASKS[0], seed=1)).accuracy
    model.save_pretrained(tmp_path / "it's")
    card = (tmp_path / "it's" / "README.md").read_text()
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card)
    cells = [token.children for token in tokens if token.type == "inline"][-3:]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [
        [("text", text)] for text in ("# <b>", "14", ", ".join(sorted(names)))
    ]
    assert f"Accuracy: {accuracy:.1%}, on 18" in card
    monkeypatch.chdir(tmp_path)
    exec(next(token.content for token in tokens if token.type == "fence"))
    assert "'label':" in capsys.readouterr().out


@pytest.mark.parametrize("method", FORMAT_1_METHODS)
def test_format_1_opens_predicts_and_learns(method):
    base = AutoModel.from_pretrained(FORMAT_1 / "base")
    model = ContinualModel.from_pretrained(base, FORMAT_1 / method)
    expected = json.loads((FORMAT_1 / "logits.json").read_text())[method]
    pixels = torch.linspace(-20, 20, 2 * 3 * tiny.SIZE**2).sin().view(2, 3, tiny.SIZE, tiny.SIZE)
    assert_close(model(pixels).logits, torch.tensor(expected), atol=1e-3, rtol=1e-3)
    assert teach(model, TASKS[2:]).class_names == [name for names in TASKS for name in names]


@pytest.mark.parametrize("method", FORMAT_1_METHODS)
def test_format_1_becomes_format_2_in_place_and_keeps_its_undo(method, tmp_path):
    base, folder = AutoModel.from_pretrained(FORMAT_1 / "base"), shutil.copytree(FORMAT_1 / method, tmp_path / "model")
    ContinualModel.from_pretrained(base, folder).save_pretrained(folder)
    assert json.loads((folder / "continual_config.json").read_text())["format_version"] == 3
    assert files_in(folder / "tasks") == files_in(FORMAT_1 / method / "tasks")
    old, new = (ContinualModel.from_pretrained(base, place) for place in (FORMAT_1 / method, folder))
    assert (new.config.center_crop, new.preprocessing.keep_long_edge) == (True, False)
    for change in (
        lambda model: model.retire_class("ant"),
        ContinualModel.undo_task,
        lambda model: teach(model, TASKS[2:]),
    ):
        assert torch.equal(probe(old), probe(new))
        change(old)
        change(new)
    assert torch.equal(probe(old), probe(new)) and new.class_names == ["bee", "cat", "fox", "gnu"]


def test_format_1_knows_a_whole_task_again():
    model = ContinualModel.from_pretrained(AutoModel.from_pretrained(FORMAT_1 / "base"), FORMAT_1 / "rainbow")
    assert tiny.trainer_for(model).train_task(tiny.dataset(TASKS[1])).images == 0


@pytest.mark.parametrize(
    ("method", "table", "edit"),
    [
        ("rainbow", "config", {"classifier": "paper"}),
        ("rainbow", "config", {"classifier": "gaussian"}),
        ("simplecil", "config", {"classifier": "statistics"}),
        ("rainbow", "config", {"projection_size": 8}),
        ("ranpac", "config", {"projection_size": 8}),
        ("rainbow", "preprocessing", {"mean": [128]}),
        ("rainbow", "preprocessing", {"size": 10**6}),
    ],
)
def test_format_1_settings_that_do_not_fit_its_tensors_are_refused_by_name(method, table, edit, tmp_path):
    folder = shutil.copytree(FORMAT_1 / method, tmp_path / "model")
    edit_manifest(folder, lambda manifest: manifest[table].update(edit))
    with pytest.raises(ValueError, match=f"{next(iter(edit))} (was edited|must)"):
        teach(ContinualModel.from_pretrained(AutoModel.from_pretrained(FORMAT_1 / "base"), folder), TASKS[2:])


def test_models_that_differ_only_in_their_images_do_not_overwrite_each_other(model, folder):
    other = AutoContinualModel.from_pretrained(folder)
    for seed, one in enumerate((model, other)):
        tiny.trainer_for(one).train_task(tiny.dataset(["yak"], seed=seed))
    other.save_pretrained(folder)
    with pytest.raises(FileExistsError, match="task-2"):
        model.save_pretrained(folder)


def test_loading_survives_a_save_that_lands_meanwhile(model, folder, monkeypatch):
    def save_first(saved, empty):
        monkeypatch.undo()
        teach(model, TASKS[1:]).save_pretrained(folder)  # two tasks, since the files before the last one are kept
        return load_state(saved, empty)

    monkeypatch.setattr("continual_prompts.model.load_state", save_first)
    assert torch.equal(probe(AutoContinualModel.from_pretrained(folder)), probe(model))
