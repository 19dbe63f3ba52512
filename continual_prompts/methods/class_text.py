"""How a class is put into words for CLIP."""

import re
from dataclasses import dataclass, field

from ..backbones.text import TextEncoder, Tokens
from ..data.names import clean_name
from .config import MethodConfig

DEFAULT_CLIP = "openai/clip-vit-base-patch32"
_MISSPELLINGS = {"cra": "crab"}  # in the labels of the Hub's uoft-cs/cifar100


@dataclass(kw_only=True)
class TextMethodConfig(MethodConfig):
    """Base of the configs of methods that read class names.

    Attributes:
        class_texts: Words for classes whose names say nothing, such as {"n01440764": "tench"}. A text is read when
            its class is taught, so entries can be added before any task.
    """

    adjustable = (*MethodConfig.adjustable, "class_texts")

    class_texts: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.class_texts = {clean_name(name): text for name, text in self.class_texts.items()}

    def tokens(self, encoder: TextEncoder, class_name: str, template: str = "{}", prompt_length: int = 0) -> Tokens:
        words = self.class_texts.get(class_name, readable(class_name))
        if not words.strip():
            raise ValueError(f"The class {class_name!r} has an empty text. Give it one with class_texts.")
        tokens = encoder.tokenize(template.replace("{}", words))
        room = encoder.room - prompt_length
        if len(tokens) > room:
            raise ValueError(
                f"The text of the class {class_name!r} takes {len(tokens)} tokens, and {max(room, 0)} fit. "
                "Give it a shorter one with class_texts."
            )
        return tokens


def readable(class_name: str) -> str:
    """`maple_tree`, `MapleTree` and `047.Maple_Tree` all read "maple tree" to CLIP, which ignores case."""
    name = re.sub(r"^\d+\.(?=[^\W\d_])", "", _MISSPELLINGS.get(class_name, class_name))
    return " ".join(re.sub(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).split())
