"""The presets, with a tiny base in place of each real one."""

import json

import pytest

from continual_prompts import AutoContinualModel
from continual_prompts.cli import main
from continual_prompts.methods.presets import PRESETS

from .. import tiny

SIZES = {"fast": 8, "balanced": 12, "best": 16}


@pytest.fixture(autouse=True)
def tiny_presets(monkeypatch, base_folders):
    for name, size in SIZES.items():
        base = base_folders["siglip" if name == "best" else "vit"]
        monkeypatch.setitem(PRESETS, name, PRESETS[name] | {"base": base, "image_size": size})


@pytest.mark.parametrize("name", SIZES)
def test_a_preset_learns_and_its_saved_model_keeps_the_base(name, tmp_path):
    model = tiny.teach(AutoContinualModel.from_preset(name, priors="empirical"))
    assert (model.preprocessing.size, model.config.priors) == (SIZES[name], "empirical")
    assert model.evaluate(tiny.dataset(model.class_names, seed=1)).accuracy > 0.9
    model.save_pretrained(tmp_path / "model")
    PRESETS[name]["base"] = "another"
    assert tiny.probe(AutoContinualModel.from_pretrained(tmp_path / "model")).equal(tiny.probe(model))


@pytest.mark.parametrize(
    ("flags", "method", "size"),
    [
        ([], "lora", 12),
        (["--preset", "fast"], "lora", 8),
        (["--preset", "best", "--image-size", "20"], "lora", 20),
        (["--base", None], "rainbow", 16),
    ],
)
def test_learn_creates_a_preset_unless_it_has_a_base(flags, method, size, tmp_path, base_folders):
    flags = [flag or base_folders["vit"] for flag in flags]
    for names in tiny.TASKS[:2]:  # a monthly script repeats its flags
        assert main(["learn", str(tmp_path / "model"), str(tiny.write_folder(tmp_path / names[0], names)), *flags]) == 0
    manifest = json.loads((tmp_path / "model" / "continual_config.json").read_text())
    assert (manifest["method"], manifest["preprocessing"]["size"], len(manifest["tasks"])) == (method, size, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset", "fastest"], "Did you mean 'fast'?"),
        (["--preset", "fast", "--method", "l2p"], "A preset has its own method"),
        (["--preset", "fast"], "not created with the preset fast"),
    ],
)
def test_a_preset_that_does_not_fit_is_refused(flags, message, tmp_path, capsys):
    command = ["learn", str(tmp_path / "model"), str(tiny.write_folder(tmp_path / "data", tiny.TASKS[0]))]
    assert main(command) == 0
    assert main([*command, *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "flags", "size"), [("preset = 'fast'", ["--base", None], 16), ("method = 'l2p'", ["--preset", "fast"], 8)]
)
def test_flags_win_over_the_file(line, flags, size, tmp_path, base_folders, capsys):
    (tmp_path / "settings.toml").write_text(line)
    paths = [str(tmp_path / "model"), str(tiny.write_folder(tmp_path / "data", tiny.TASKS[0]))]
    flags = [*(flag or base_folders["vit"] for flag in flags), "--config", str(tmp_path / "settings.toml")]
    assert main(["learn", *paths, *flags, "--dry-run", "--format", "csv"]) == 0
    assert f"at {size} px" in capsys.readouterr().err


def test_a_dry_run_foresees_the_steps(tmp_path, capsys):
    command = ["learn", str(tmp_path / "model"), str(tiny.write_folder(tmp_path / "data", tiny.TASKS[1], 16))]
    assert main([*command, "--dry-run", "--format", "json"]) == 0
    expected = json.loads(capsys.readouterr().out)
    assert not (tmp_path / "model").exists()
    assert (expected["base"], expected["image_size"]) == (PRESETS["balanced"]["base"], 12) and expected["seconds"] > 0
    assert main(command) == 0
    assert "Accuracy on 8 held-out images of this task: 100% (8 right)" in capsys.readouterr().out
    assert AutoContinualModel.from_pretrained(tmp_path / "model").state.steps_taken == expected["steps"] == 30


def test_a_dry_run_says_that_a_small_task_leaves_the_features(tmp_path, capsys):
    data = tiny.write_folder(tmp_path / "data", tiny.TASKS[1], 15)
    assert main(["learn", str(tmp_path / "model"), str(data), "--dry-run"]) == 0
    assert "no steps, so the features stay as they are" in capsys.readouterr().out
