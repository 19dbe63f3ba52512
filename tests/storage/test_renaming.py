"""A later release may rename a setting or a class, and still opens what this one saved."""

import shutil
from dataclasses import dataclass, fields, make_dataclass, replace

import pytest
import torch
from huggingface_hub import constants

from continual_prompts import AutoContinualModel, ContinualModel, RainbowPromptConfig
from continual_prompts.backbones.records import Fingerprint
from continual_prompts.cli import main
from continual_prompts.methods import registry
from continual_prompts.methods.config import MethodConfig
from continual_prompts.storage import manifest, migrations
from continual_prompts.storage.folder import open_folder, with_base_folder, without_base_folder

from ..tiny import edit_manifest, probe
from .test_format_2 import ROOT, load_base


def rename_a_setting(monkeypatch):
    """Pretend to be a release whose RainbowPrompt calls `prompt_length` `rows`, and has no setting of the old name."""
    own = [field for field in fields(RainbowPromptConfig) if field.name not in MethodConfig.field_names()]
    renamed = make_dataclass(
        "RenamedConfig",
        [(field.name.replace("prompt_length", "rows"), field.type, field.default) for field in own],
        bases=(MethodConfig,),
        namespace={"prompt_length": property(lambda self: self.rows)},  # for the method's code
        kw_only=True,
    )

    def migration(values):
        values["config"]["rows"] = values["config"].pop("prompt_length")

    monkeypatch.setitem(registry.METHODS, "rainbow", registry.METHODS["rainbow"]._replace(config_class=renamed))
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, migration])
    monkeypatch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)


@pytest.mark.parametrize("name", ["adapting", "../format_1/rainbow"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_model_and_its_copies_open_after_a_setting_is_renamed(name, saved_again, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / name, tmp_path / "model")
    base = load_base()
    old = ContinualModel.from_pretrained(base, folder)
    if saved_again:
        old.save_pretrained(folder)
    expected = probe(old)

    rename_a_setting(monkeypatch)
    assert main(["export", str(folder), str(tmp_path / "copy"), "--inference-only"]) == 0  # which builds no model
    ContinualModel.from_pretrained(base, folder).save_pretrained(tmp_path / "saved")
    for place in (folder, tmp_path / "copy", tmp_path / "saved"):
        new = ContinualModel.from_pretrained(base, place)
        assert "prompt_length" not in new.config.to_dict() and new.config.rows == old.config.prompt_length
        assert torch.equal(probe(new), expected)


def test_an_edit_is_still_noticed_after_a_setting_is_renamed(tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "adapting", tmp_path / "model")
    rename_a_setting(monkeypatch)
    assert main(["export", str(folder), str(tmp_path / "copy"), "--inference-only"]) == 0
    for place, name in [(folder, "prompt_length"), (tmp_path / "copy", "rows")]:
        edit_manifest(place, lambda values: values["config"].update(second_pass_threshold=0))
        assert open_folder(place).manifest.config["second_pass_threshold"] == 0
        edit_manifest(place, lambda values, name=name: values["config"].update({name: 4}))
        with pytest.raises(ValueError, match=f"config.{name} was edited"):
            open_folder(place)


def test_a_base_is_remembered_after_a_class_is_renamed(tmp_path, monkeypatch):
    @dataclass(kw_only=True)
    class Signature(Fingerprint):
        pass

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    saved = open_folder(ROOT / "adapting").manifest
    copy = without_base_folder(replace(saved, base=replace(saved.base, name=str(tmp_path))))
    renamed = replace(copy, base=replace(copy.base, fingerprint=Signature(**vars(copy.base.fingerprint))))
    assert type(renamed.base.fingerprint) is Signature and renamed.base.name is None
    assert with_base_folder(renamed).base.name == str(tmp_path)


def test_a_base_that_the_last_release_remembered_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path))
    name = "08f78405bdd9a56ebcde51f023180d2910cd51f45413a76b553ff1ef42cee5b9"  # as version 0.2 gave it
    note = tmp_path / "continual-prompts/bases" / name
    note.parent.mkdir(parents=True)
    note.write_text(str(ROOT.parent / "format_1/base"))
    model = AutoContinualModel.from_pretrained(ROOT / "inference-only")
    assert torch.equal(probe(model), probe(ContinualModel.from_pretrained(load_base(), ROOT / "inference-only")))
