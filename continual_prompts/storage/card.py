"""The model card."""

import codecs
import html
import re
from typing import Any

import yaml

from .manifest import Manifest, Measurement

CARD_NAME = "README.md"
_OURS = (
    "<!-- continual-prompts rewrites the part below at each save. Your own text is kept above and after it. -->",
    "<!-- End of the part that continual-prompts rewrites. -->",
)
_COPIED = (
    "<!-- `continual-prompts push` copies the part below from the README.md of the model's folder. -->",
    "<!-- End of the copied part. -->",
)
_HEADER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)


def model_card(manifest: Manifest, location: str, existing: bytes, folder_card: bytes = b"") -> bytes:
    """The card for a model that loads from `location`. Whatever people added to an `existing` card is kept.

    So is what they added to `folder_card`, the card in the folder that the model is copied from.
    """
    header, metadata, text = _split(existing)
    _, folder_metadata, folder_text = _split(folder_card)
    if metadata is not None:  # a header that we cannot read stays as it is
        merged = _merged(_merged(metadata, folder_metadata or {}), _metadata(manifest))
        if merged != metadata:
            comments = "".join(f"{comment}\n" for comment in re.findall(r"(?<!\S)#[^\r\n]*", header))
            header = f"---\n{comments}{yaml.safe_dump(merged, sort_keys=False, allow_unicode=True)}---\n"
    text = _with_part(text, _OURS, _body(manifest, location))
    if folder_card:
        text = _with_folder_text(text, folder_text)
    return (header + text).encode(errors="surrogateescape")


def in_utf8(card: bytes) -> bytes:
    """The Hub takes no other encoding. A few stray bytes are Western Windows', and a whole word of them is not."""
    text = _decoded(card)
    if re.search("[\udc80-\udcff]{4}", text):
        raise ValueError(f"The model's {CARD_NAME} is in an encoding that cannot be told. Save it as UTF-8.")
    return re.sub(
        "[\udc80-\udcff]", lambda byte: bytes([ord(byte[0]) & 255]).decode("cp1252", "replace"), text
    ).encode()


def _decoded(card: bytes) -> str:
    """So that an unknown encoding's bytes survive."""
    if card.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return card.decode("utf-16", "replace")
    return card.decode(errors="surrogateescape")


def _split(card: bytes) -> tuple[str, dict[str, Any] | None, str]:
    """Its YAML header, the metadata in that (None if it is no table), and its text."""
    text = _decoded(card)
    header = _HEADER.match(text)
    if header is None:
        return "", {}, text
    try:
        metadata = yaml.safe_load(header[1]) or {}
    except (yaml.YAMLError, ValueError):
        metadata = None
    ended = header[0].removesuffix("\n") + "\n"
    return ended, metadata if isinstance(metadata, dict) else None, text[header.end() :]


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """`first`, with the entries and the tags of `second` that it lacks."""
    merged = first | {name: value for name, value in second.items() if first.get(name) is None}
    tags = _tags(merged)
    new_tags = [tag for tag in _tags(second) if tag not in tags]
    return merged | {"tags": tags + new_tags} if new_tags else merged


def _tags(metadata: dict[str, Any]) -> list[Any]:
    tags = metadata.get("tags") or []
    return tags if isinstance(tags, list) else [tags]


def _around(text: str, marks: tuple[str, str]) -> tuple[str, str]:
    """The text before the marked part, and the text after it. A part that has lost its end is people's text."""
    before, _, rest = text.partition(marks[0])
    _, end, after = rest.partition(marks[1])
    return (before, after) if end else (before + rest, "")


def _with_part(text: str, marks: tuple[str, str], part: str) -> str:
    before, after = _around(text, marks)
    return f"{before.rstrip()}\n\n{marks[0]}\n\n{part}\n{marks[1]}" + (after or "\n")


def _with_folder_text(text: str, folder_text: str) -> str:
    """The folder may be a download of this very card, so a whole block that is here already is left out."""
    rest = "".join(_around(text, _COPIED))
    present = _peoples_blocks(rest)
    own = [block for block in _peoples_blocks(folder_text) if block not in present]
    return _with_part(text, _COPIED, "\n\n".join(own) + "\n") if own else rest


def _peoples_blocks(text: str) -> list[str]:
    """What stands outside our part, cut at our marks."""
    outside = _COPIED[0].join(_around(text, _OURS))
    blocks = re.split("|".join(map(re.escape, _COPIED)), outside)
    return [block.strip("\r\n") for block in blocks if block.strip()]


def _metadata(manifest: Manifest) -> dict[str, Any]:
    ours = {"library_name": "continual-prompts", "pipeline_tag": "image-classification", "tags": ["continual-learning"]}
    base = manifest.base.hub_name
    return ours | {"base_model": base, "base_model_relation": "adapter"} if base else ours


def _accuracy(measured: Measurement | None) -> str:
    if measured is None:
        return "not measured since the last task"
    data = _as_text(measured.data) if measured.data else "the author's data"
    accuracy = f"{measured.accuracy:.1%}, on {measured.images} images in {measured.classes} classes from {data}"
    if measured.learned_images:
        return f"{accuracy}. **The model had learned {measured.learned_images} of them, so expect less on new images.**"
    return accuracy


def _body(manifest: Manifest, location: str) -> str:
    base = manifest.base
    rows = "".join(
        f"| {_as_text(task.name)} | {task.images} | {', '.join(map(_as_text, task.class_names))} |\n"
        for task in manifest.tasks
        if task.kind != "removed"
    )
    where = repr(location).replace("<", r"\x3c")  # so that it cannot spell the end of our part
    loader, arguments = ("AutoContinualModel", where) if base.name else ("ContinualModel", f"base, {where}")
    return f"""# An image classifier that learns task after task

- Base model: {_as_text(base.hub_name or "not published; ask the author")} ({_as_text(base.architecture)}, frozen)
- Method: {_as_text(manifest.method)}, at {manifest.input_sizes}
- Classes: {len(manifest.class_names)}
- Accuracy: {_accuracy(manifest.measurement)}

```python
from PIL import Image
from continual_prompts import {loader}

model = {loader}.from_pretrained({arguments})
image = Image.new("RGB", (224, 224))  # or the path of your own image
print(model.predict([image], top_k=3))
```

| Task | Images | Classes |
|---|---|---|
{rows}"""


def _as_text(name: str) -> str:
    """`name` with no meaning in Markdown or HTML. An underscore inside a word has none already."""
    markup = r"[\\`*~\[\]()!|#$:@{}]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\."
    return html.escape(re.sub(markup, r"\\\g<0>", " ".join(name.split())), quote=False)
