"""The model card."""

import html
import re
from pathlib import Path

from huggingface_hub import ModelCardData

from .manifest import Manifest

CARD_NAME = "README.md"
_START = "<!-- continual-prompts rewrites the part below at each save. Your own text is kept above and after it. -->"
_END = "<!-- End of the part that continual-prompts rewrites. -->"


def model_card(manifest: Manifest, location: str, existing: bytes) -> bytes:
    """The card for a model that loads from `location`. Whatever people added to an `existing` card is kept."""
    before, _, rest = (existing or _front_matter(manifest).encode()).partition(_START.encode())
    after = rest.partition(_END.encode())[2]
    ours = f"{_START}\n\n{_body(manifest, location)}\n{_END}"
    return before.rstrip() + b"\n\n" + ours.encode() + (after or b"\n")


def _front_matter(manifest: Manifest) -> str:
    metadata = ModelCardData(
        library_name="continual-prompts", pipeline_tag="image-classification", tags=["continual-learning"]
    )
    if manifest.base.name and not Path(manifest.base.name).is_absolute():
        metadata["base_model"] = manifest.base.name
        metadata["base_model_relation"] = "adapter"
    return f"---\n{metadata.to_yaml()}\n---"


def _body(manifest: Manifest, location: str) -> str:
    base = manifest.base
    measured = manifest.measurement
    accuracy = "not measured since the last task"
    if measured:
        accuracy = f"{measured.accuracy:.1%}, on {measured.images} of the author's images in {measured.classes} classes"
    rows = "".join(
        f"| {_as_text(task.name)} | {task.images} | {', '.join(map(_as_text, task.class_names))} |\n"
        for task in manifest.tasks
    )
    where = repr(location).replace("<", r"\x3c")  # so that it cannot spell the end of our part
    loader, arguments = ("AutoContinualModel", where) if base.name else ("ContinualModel", f"base, {where}")
    return f"""# An image classifier that learns task after task

- Base model: {_as_text(base.name or "not published; build it as `base`")} ({_as_text(base.architecture)}, frozen)
- Method: {_as_text(manifest.method)}, at {manifest.preprocessing.size} px
- Classes: {len(manifest.class_names)}
- Accuracy: {accuracy}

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
