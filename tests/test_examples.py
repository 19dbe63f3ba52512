"""The example scripts and the docs' code, run on tiny base models."""

import re
import runpy
import shlex
import sys
from importlib import import_module
from pathlib import Path

import pytest

from continual_prompts.cli import main
from continual_prompts.methods import registry
from continual_prompts.methods.presets import PRESETS

from . import tiny
from .loopback_hub import TOKEN

ROOT = Path(__file__).parents[1]
SIGLIP = "google/siglip-base-patch16-224"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def photos(tmp_path, monkeypatch, base_folders):
    for name, settings in PRESETS.items():
        monkeypatch.setitem(PRESETS, name, settings | {"base": base_folders["vit"], "image_size": tiny.SIZE})
    monkeypatch.chdir(tmp_path)
    tiny.write_folder(tmp_path / "photos/spring", tiny.TASKS[0])
    tiny.write_folder(tmp_path / "photos/autumn", tiny.TASKS[1])
    tiny.write_folder(tmp_path / "photos/held-out", tiny.TASKS[0], seed=1)
    tiny.pictures("heron", 1)[0].save("heron.jpg")


def write_groceries(products):
    """Made-up pictures in the folders of the tutorial's data set."""
    for seed, split in enumerate(("train", "test")):
        for product in set(products):
            folder = Path("GroceryStoreDataset/dataset", split, "Fruit", product)
            folder.mkdir(parents=True)
            for index, picture in enumerate(tiny.pictures(product, 8, seed)):
                picture.save(folder / f"{product}_{index:03d}.jpg", quality=95)


def test_the_example_scripts(photos, base_folders, capsys):
    for data in ("photos/spring", "photos/autumn"):
        runpy.run_path(ROOT / "examples/monthly_update.py")["main"]("wildlife", data, base_folders["vit"])
    runpy.run_path(ROOT / "examples/own_loop.py")["main"]("photos/spring", base_folders["vit"])
    output = capsys.readouterr().out
    assert "task-2 added ['dog', 'eel']" in output and "'label': 'ant'" in output


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
def test_the_speed_script_still_fits_the_library(monkeypatch, capsys):
    """It reaches into private parts. Its times are not checked."""
    monkeypatch.syspath_prepend(ROOT / "examples/benchmarks")
    speed, sizes = import_module("speed"), import_module("random_models").SIZES
    for name, kind in {"dinov2-small": "dinov2", "ViT-B/16": "vit", "CLIP L/14": "clip"}.items():
        monkeypatch.setitem(sizes, name, (tiny.base_config(kind), tiny.SIZE))
        monkeypatch.setitem(speed.CPU_IMAGES, name, 10)
    monkeypatch.setattr(sys, "argv", ["speed.py", "--cases", "fast", "small", "growth", "protps"])
    speed.main()
    output = capsys.readouterr().out
    assert len(re.findall(r"learn, .* F .* queries .*, steps .*, statistics ", output)) == 3
    assert all(part in output for part in ("learn, task 2", "baseline: the steps", "against task 10", "1,000 classes"))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_the_docs_python(page, photos, base_folders, monkeypatch):
    monkeypatch.setattr(registry, "METHODS", dict(registry.METHODS))  # a page registers one
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    code = code.replace("facebook/dinov2-small", base_folders["vit"]).replace("me/wildlife", f"me/{page.stem}")
    code = code.replace(SIGLIP, base_folders["siglip"])
    if "GroceryStoreDataset" in code:
        write_groceries(re.findall(r'"([A-Z][\w-]+)"', code))
    exec(code.replace("openai/clip-vit-base-patch32", base_folders["clip"]), names := {})
    assert names["model"].predict(["heron.jpg"], threshold=0)[0][0]["label"] in names["model"].class_names


def test_the_docs_commands(photos, base_folders, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    text = (ROOT / "docs/command-line.md").read_text().replace(SIGLIP, base_folders["siglip"])
    Path("settings.toml").write_text(re.search(r"```toml\n(.*?)```", text, re.DOTALL)[1])
    commands = re.findall(r"^continual-prompts (.*)", text, re.MULTILINE)
    assert commands and [main(shlex.split(line, comments=True)) for line in commands] == [0] * len(commands)
