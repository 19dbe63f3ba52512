"""docs/reference.md shows every public name, and all that it shows is documented. `make docs` checks the links."""

import doctest
import re
from pathlib import Path

import griffe
import pytest
import yaml
from transformers import AutoModel

import continual_prompts
from continual_prompts.methods import baselines

from . import tiny

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"(?m)^::: continual_prompts\.api\.(\w+)\n((?: .*\n)*)", (ROOT / "docs/reference.md").read_text())
OPTIONS = {name: yaml.safe_load(block)["options"] if block else {} for name, block in BLOCKS}
MEMBERS = [f"{name}.{member}" for name, options in OPTIONS.items() for member in options.get("members", [])]


@pytest.fixture(scope="module")
def api():
    return griffe.load("continual_prompts", search_paths=[ROOT], docstring_parser="google")["api"]


def sections_of(item):
    """The parts of a docstring, by kind: "parameters", "returns", "example" and so on."""
    sections = item.docstring.parsed if item.docstring else []
    return {one.value.kind if one.kind == "admonition" else one.kind.value: one.value for one in sections}


def described_in(item):
    sections = sections_of(item)
    return {entry.name.lstrip("*") for kind in ("parameters", "attributes") for entry in sections.get(kind, [])}


def arguments_of(item):
    if item.is_class and "NamedTuple" in map(str, item.bases):
        return {name for name, member in item.members.items() if member.is_attribute}
    return set() if item.is_attribute else {parameter.name for parameter in item.parameters} - {"self", "cls"}


def test_the_reference_shows_every_public_name_once():
    assert sorted(name for name, _ in BLOCKS) == sorted(continual_prompts.__all__)


@pytest.mark.parametrize("name", [*OPTIONS, *MEMBERS])
def test_a_docstring_covers_the_arguments_and_the_result(name, api):
    item = api[name]
    sections = sections_of(item)
    assert "text" in sections
    described = described_in(item)
    if item.is_class:
        inherited = [arguments_of(base) for base in item.mro() if base.name in OPTIONS]  # which are checked there
        described = described.union(*inherited)
        if "__init__" in item.members:
            described |= described_in(item["__init__"])
    if OPTIONS.get(name, {}).get("merge_init_into_class", True):  # otherwise users never call the constructor
        assert arguments_of(item) - described == set()
    if item.is_function and str(item.returns) != "None":
        assert sections.keys() & {"returns", "yields"}
    if name in OPTIONS:
        assert sections.keys() & {"example", "examples"}


@pytest.mark.parametrize("name", [name for name in vars(baselines) if name.endswith("Config")])
def test_a_baselines_example_runs(name, monkeypatch):
    monkeypatch.setattr(AutoModel, "from_pretrained", lambda base: tiny.make_base("clip" if "clip" in base else "vit"))
    config_class = getattr(continual_prompts, name)
    names = {
        "AutoModel": AutoModel,
        "get_continual_model": lambda *given: continual_prompts.get_continual_model(*given, tiny.make_processor()),
        name: config_class,
    }
    for example in doctest.DocTestParser().get_examples(config_class.__doc__):
        exec(example.source, names)
    assert type(names["model"].config) is config_class
