"""The real huggingface_hub client, against a server on loopback."""

import json
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel

from continual_prompts import AutoContinualModel, ContinualModel, RainbowPromptConfig, get_continual_model
from continual_prompts.cli import main
from continual_prompts.storage.card import model_card

from .. import tiny
from ..loopback_hub import TOKEN
from ..tiny import TASKS, files_in, probe, teach

load = AutoContinualModel.from_pretrained


@pytest.fixture
def repo(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.committed.clear()
    hub.downloaded.clear()
    return f"me/model-{uuid.uuid4().hex}"


@pytest.fixture
def model(hub, repo, base_folders):
    """A model of one task, pushed to `repo`. Its base is on the Hub too."""
    hub.commit(f"{repo}-base", files_in(Path(base_folders["vit"])))
    model = teach(get_continual_model(AutoModel.from_pretrained(f"{repo}-base"), RainbowPromptConfig()), TASKS[:1])
    model.push_to_hub(repo)
    return model


def kinds(paths):
    return sorted(re.sub(r"-\w+\.safetensors", "", path) for path in paths)


def test_a_push_is_one_commit_of_the_new_files(hub, repo, model):
    hub.committed.clear()
    url = teach(model, TASKS[1:2]).push_to_hub(repo)
    sha, files = hub.head(repo)
    assert len(hub.repos[repo]) == 3 and url.endswith(sha)  # the repository's creation, and two pushes
    assert kinds(hub.committed) == [
        "README.md",
        "continual_config.json",
        "shared",
        "statistics/001",
        "tasks/001",
        "training",
    ]
    assert kinds(files) == sorted(
        [".gitattributes", "config.yaml", "tasks/000", "statistics/000", "shared", "training", *kinds(hub.committed)]
    )
    assert_close(probe(load(repo)), probe(model))


def test_the_training_file_comes_later_and_from_the_same_commit(hub, repo, model, tmp_path):
    loaded, to_save, to_push = load(repo), load(repo), load(repo)
    probe(loaded)
    assert "training" not in kinds(hub.downloaded)
    teach(model, TASKS[1:2]).push_to_hub(repo)
    to_save.save_pretrained(tmp_path)
    to_push.push_to_hub(f"{repo}-fork")
    for other in (loaded, load(tmp_path), load(f"{repo}-fork")):
        assert_close(probe(teach(other, TASKS[1:2])), probe(model))


def test_revisions_of_the_model_and_its_base(hub, repo, model, tmp_path):
    first, expected = hub.head(repo)[0], probe(model)
    teach(model, TASKS[1:2]).push_to_hub(repo)
    tiny.make_base("vit", seed=1).save_pretrained(tmp_path)
    hub.commit(f"{repo}-base", files_in(tmp_path))
    assert_close(probe(load(repo, revision=first)), expected)


def test_a_folder_has_no_revisions(model, tmp_path):
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="is a folder, which has no revisions"):
        load(tmp_path, revision="main")


@pytest.mark.parametrize("name", ["modle", "models/modle", "./models/modle"])
def test_a_mistyped_folder_does_not_exist(name):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load(name)


def test_a_new_repository_is_private_unless_one_asks(hub, repo, model, tmp_path, monkeypatch):
    model.save_pretrained(tmp_path)
    model.push_to_hub(f"{repo}-a", private=False)
    for suffix, flags in {"b": ["--public"], "c": [], "d": ["--private"], "e": ["--inference-only"]}.items():
        assert main(["push", str(tmp_path), f"{repo}-{suffix}", *flags]) == 0
    assert [f"{repo}-{suffix}" in hub.private for suffix in "abcde"] == [False, False, True, True, True]
    monkeypatch.setenv("HF_TOKEN", "a-strangers-token")
    with pytest.raises(FileNotFoundError, match=repo):
        load(repo)
    assert teach(load(repo, token=TOKEN), TASKS[1:2]).task_names == ["task-1", "task-2"]


def test_a_load_fetches_the_file_that_the_hub_counts_if_there_is_one(hub, repo, model):
    load(repo)
    assert hub.downloaded.count("config.yaml") == 1 and "config.json" not in hub.head(repo)[1]
    hub.commit(repo, {name: content for name, content in hub.head(repo)[1].items() if name != "config.yaml"})
    assert_close(probe(load(repo)), probe(model))


@pytest.mark.parametrize(("status", "cause"), [(None, "the connection failed"), (429, "too many requests")])
def test_a_failing_hub_gives_one_line_with_the_cause(status, cause, hub, repo, model, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    loading = [f"{repo}/resolve/main", ".safetensors"]
    teach(model, TASKS[1:2])
    for part in [*loading, "/create", f"models/{repo}", "/validate", "/preupload", "/batch", "/lfs/", "/commit"]:
        monkeypatch.setattr(hub, "failures", {part: status})
        with pytest.raises(OSError, match=cause) as error:
            load(repo) if part in loading else model.push_to_hub(repo)
        assert "\n" not in str(error.value) and not (status and "exist" in str(error.value))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_card_in_a_windows_encoding_is_pushed_as_utf8(encoding, hub, repo, model, tmp_path):
    model.save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("---\nauthor: Zoë\n---\nGröße: “5 €”\n", encoding)
    model.save_pretrained(tmp_path)
    assert main(["push", str(tmp_path), repo]) == 0
    card = huggingface_hub.ModelCard(hub.head(repo)[1]["README.md"].decode())
    assert card.data.author == "Zoë" and "Größe: “5 €”" in card.text


def test_loading_works_offline_from_the_cache(hub, repo, model, monkeypatch):
    online = probe(load(repo))
    del hub.repos[repo], hub.repos[f"{repo}-base"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    offline = load(repo)
    assert torch.equal(probe(offline), online)
    with pytest.raises(FileNotFoundError, match=r"(training|statistics/000)-"):
        teach(offline, TASKS[1:2])


def test_a_push_never_overwrites_someone_elses_work(hub, repo, model, monkeypatch):
    teach(load(repo), TASKS[2:]).push_to_hub(repo)
    theirs = hub.head(repo)
    with pytest.raises(FileExistsError, match="task-2"):
        teach(model, TASKS[1:2]).push_to_hub(repo)
    with pytest.raises(FileExistsError, match="holds something else"):
        model.push_to_hub(f"{repo}-base")
    monkeypatch.setattr(hub, "before_commit", lambda: hub.commit(repo, theirs[1]))
    with pytest.raises(FileExistsError, match="Someone else has just pushed"):
        teach(load(repo), TASKS[1:2]).push_to_hub(repo)
    assert hub.head(repo)[1] == theirs[1]


def test_the_push_command_and_the_cards_example(hub, repo, model, tmp_path, capsys):
    model.save_pretrained(tmp_path)
    assert main(["push", str(tmp_path), f"{repo}-copy", "--format", "json"]) == 0
    sha, files = hub.head(f"{repo}-copy")
    assert json.loads(capsys.readouterr().out)["commit"].endswith(sha)
    card = files["README.md"].decode()
    assert (
        huggingface_hub.ModelCard(card).data.base_model == f"{repo}-base" and "| task-1 | 48 | ant, bee, cat |" in card
    )
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1])
    assert "'label': 'ant'" in capsys.readouterr().out


def test_a_models_description_is_read_without_torch(repo, model):
    script = f"import sys; from continual_prompts.storage import hub; print(hub.open_model({repo!r}).manifest.method)"
    script += "; print({'torch', 'transformers', 'datasets'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["rainbow", "set()"]


def test_a_push_to_a_public_repository_must_be_asked_for(hub, repo, model):
    hub.private.remove(repo)
    before = hub.head(repo)
    teach(model, TASKS[1:2])
    for options in ({}, {"private": True}):
        with pytest.raises(PermissionError, match=r"is public, so nothing was pushed.*--public"):
            model.push_to_hub(repo, **options)
    assert hub.head(repo) == before
    model.push_to_hub(repo, private=False)
    assert load(repo).task_names == ["task-1", "task-2"]


def test_a_push_keeps_the_text_of_the_folder_and_of_the_repository(hub, repo, model, tmp_path):
    hub.commit(f"{repo}-new", {"README.md": b"---\nlicense: mit\n---\nWritten on the Hub.\n"})
    hub.private.add(f"{repo}-new")
    model.save_pretrained(tmp_path)
    original = (tmp_path / "README.md").read_text().replace("---\n", "---\nlanguage: en\n", 1)
    for note in ("A first draft.", "Taken in Wales."):
        (tmp_path / "README.md").write_text(f"{original}\n{note}\n")
        assert main(["push", str(tmp_path), f"{repo}-new"]) == 0
    model.push_to_hub(f"{repo}-new")
    card = huggingface_hub.ModelCard(hub.head(f"{repo}-new")[1]["README.md"].decode())
    assert (card.data.license, card.data.language, card.data.library_name) == ("mit", "en", "continual-prompts")
    phrases = ("Written on the Hub.", "Taken in Wales.", "A first draft.", "# An image classifier")
    assert [card.text.count(phrase) for phrase in phrases] == [1, 1, 0, 1]


def test_no_copy_for_others_holds_a_local_path(hub, repo, base_folders, tmp_path, monkeypatch):
    base = AutoModel.from_pretrained(base_folders["vit"])
    model = teach(get_continual_model(base, RainbowPromptConfig()), TASKS[:1])
    tiny.trainer_for(model).evaluate(tiny.write_folder(tmp_path / "held-out", TASKS[0], seed=1))
    whole, saved, exported = (tmp_path / name for name in ("whole", "saved", "exported"))
    model.save_pretrained(whole)
    model.save_pretrained(saved, inference_only=True)
    model.push_to_hub(repo)
    assert (
        main(["push", str(whole), f"{repo}-copy"])
        == main(["export", str(whole), str(exported), "--inference-only"])
        == 0
    )
    copies = [hub.head(repo)[1], hub.head(f"{repo}-copy")[1], files_in(saved), files_in(exported)]
    contents = [(whole / "README.md").read_bytes(), *(content for files in copies for content in files.values())]
    assert not any(tmp_path.parent.name.encode() in content for content in contents)  # which holds the base too
    for place in (repo, saved, exported):
        assert_close(probe(load(place)), probe(model))  # this machine remembers the folder
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "another-machine"))
    for place in (repo, saved):
        assert_close(probe(ContinualModel.from_pretrained(base, place)), probe(model))
        with pytest.raises(ValueError, match="a folder on its author's machine"):
            load(place)


@pytest.mark.parametrize("way", ["revision", "cache_dir"])
def test_a_bases_weights_and_processor_come_from_one_recorded_commit(way, hub, repo, base_folders, tmp_path):
    files = files_in(Path(base_folders["vit"]))
    old = hub.commit(repo, files)
    AutoModel.from_pretrained(repo)
    tiny.make_base("vit", seed=1).save_pretrained(tmp_path)
    processor = json.loads(files["preprocessor_config.json"]) | {"image_mean": [0, 0, 0]}
    new = hub.commit(repo, files_in(tmp_path) | {"preprocessor_config.json": json.dumps(processor).encode()})
    if way == "revision":
        AutoModel.from_pretrained(repo)
    base = AutoModel.from_pretrained(repo, **{way: old if way == "revision" else tmp_path / "cache"})
    manifest = get_continual_model(base, RainbowPromptConfig()).bundle().manifest
    assert manifest.base.revision == (old if way == "revision" else new)
    assert (manifest.preprocessing.mean == (0, 0, 0)) == (way == "cache_dir")


def test_a_folders_text_is_copied_whole_even_where_it_repeats_the_card():
    manifest = tiny.make_model("simplecil").bundle().manifest
    card = model_card(manifest, "me/birds", b"## Licence\n\nMIT.\n")
    own = b"## Licence\n\nNon-commercial.\n\n```python\nfrom PIL import Image\n```"
    once = model_card(manifest, "me/birds", card, model_card(manifest, "birds", own))
    assert own in once and model_card(manifest, "me/birds", once, once) == once
