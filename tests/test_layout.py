"""The layers of docs/development.md."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "continual_prompts"


def test_each_layer_imports_only_from_those_under_it():
    layout = (ROOT / "docs/development.md").read_text().partition("## Layout")[2]
    rows = re.findall(r"(?m)^\| (`.*?) \|", layout)
    depth = {name: place for place, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    depth["api"] = 0.5  # the demo uses it
    upward = []
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and node.module and parts[0][0] != "_":
                imported = node.module.partition(".")[0]
                if imported != parts[0] and depth[imported] <= depth[parts[0]]:
                    upward.append(f"{path.name} imports {node.module}")
    assert len(depth) > 10 and not upward


def test_no_module_imports_itself_through_others():
    imports = {}
    for path in set(PACKAGE.rglob("*.py")) - set(PACKAGE.rglob("__init__.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        sources = [
            (resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0]), node) for node in nodes
        ]
        imports[module] = {
            name for source, node in sources for one in node.names for name in (source, f"{source}.{one.name}")
        }
    TopologicalSorter(imports).prepare()  # raises on a cycle
    assert "continual_prompts.model" in imports["continual_prompts.trainer"]
