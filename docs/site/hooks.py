"""MkDocs hooks, by which the same Markdown reads well in the repository and on the site."""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parents[1]
ROOT = DOCS.parent
README = ROOT / "README.md"
LINKED_PATH = re.compile(r"(?<=\]\()[\w./-]+(?=[#)])")


def on_config(config: MkDocsConfig) -> None:
    """The navigation has the pages in the order of the README's table of pages, and then any others."""
    table = README.read_text(encoding="utf-8").rpartition("\n## Documentation")[2]
    listed = re.findall(r"\]\(docs/([\w-]+\.md)", table)
    present = sorted(path.name for path in DOCS.glob("*.md"))
    config.nav = [{"Overview": "index.md"}, *dict.fromkeys(listed + present)]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the README as the front page, and a page for each file or folder outside docs/ to which a page links."""
    sources = {page.src_uri: DOCS / page.src_uri for page in files.documentation_pages()} | {"index.md": README}
    pages = {}
    for address, source in sources.items():
        text = source.read_text(encoding="utf-8")
        targets = {link: (source.parent / link).resolve() for link in LINKED_PATH.findall(text)}
        pages[address] = _relinked(text, targets)
        for target in filter(_is_source_code, targets.values()):
            pages[_address_of(target)] = _listing(target)
    for address, text in pages.items():
        if original := files.get_file_from_path(address):
            files.remove(original)
        files.append(File.generated(config, address, content=text))


def _relinked(text: str, targets: dict[str, Path]) -> str:
    return LINKED_PATH.sub(lambda link: _address_of(targets[link[0]]), text)


def _is_source_code(target: Path) -> bool:
    return target.exists() and target != README and not target.is_relative_to(DOCS)


def _address_of(target: Path) -> str:
    """Where the site has it. A target that does not exist is left for MkDocs to report."""
    if target == README:
        return "index.md"
    if _is_source_code(target):
        return f"source/{target.relative_to(ROOT).as_posix()}.md"
    return Path(os.path.relpath(target, DOCS)).as_posix()


def _listing(target: Path) -> str:
    """A page that shows a file, or each file of a folder."""
    title = f"# {target.relative_to(ROOT).as_posix()}"
    if target.is_file():
        return f"{title}\n\n{_code_block(target)}"
    sections = [f"## {path.name}\n\n{_code_block(path)}" for path in sorted(target.iterdir()) if path.is_file()]
    return "\n\n".join([title, *sections])


def _code_block(path: Path) -> str:
    return f"````{path.suffix.removeprefix('.')}\n{path.read_text(encoding='utf-8')}````"
