"""A Griffe extension for the reference. Without it, a docstring's "Example:" is read as prose."""

from typing import Any

import griffe


class ExamplesAreCode(griffe.Extension):
    def on_object(self, *, obj: griffe.Object, **_: Any) -> None:
        for section in obj.docstring.parsed if obj.docstring else []:
            is_example = isinstance(section, griffe.DocstringSectionAdmonition) and section.value.kind == "example"
            if is_example and "```" not in section.value.contents:
                code = section.value.contents
                language = "pycon" if code.startswith(">>>") else "python"
                section.value.contents = f"```{language}\n{code}\n```"
