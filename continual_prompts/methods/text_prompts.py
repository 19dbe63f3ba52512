"""What the methods share that read class names, and put words or learned prompts before them."""

import re
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.text import TextEncoder, Tokens
from ..data.names import clean_name
from ..data.passes import TaskData
from ..state.task import Task
from ..utils.tensors import Tensors
from .base import Learner, Method
from .config import MethodConfig

DEFAULT_CLIP = "openai/clip-vit-base-patch32"
_MISSPELLINGS = {"cra": "crab"}  # in the labels of the Hub's uoft-cs/cifar100
_PADDING = -1

Config = TypeVar("Config", bound="TextMethodConfig")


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


class TextPromptMethod(Method[Config]):
    """Each task stores its learner's parameters, and its names' `tokens`, which a later renaming does not change."""

    default_base = DEFAULT_CLIP
    reads_text = True
    has_fixed_features = True

    @property
    @abstractmethod
    def context_length(self) -> int:
        """The number of learned tokens before a name."""

    def check_task(self, task: Task) -> None:
        self.name_tokens(task)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        return super().end_task(task, data, learner) | {"tokens": self.padded_tokens(task)}

    def padded_tokens(self, task: Task) -> Tensor:
        return nn.utils.rnn.pad_sequence([torch.tensor(name) for name in self.name_tokens(task)], True, _PADDING)

    def name_tokens(self, task: Task) -> list[Tokens]:
        return [self.config.tokens(self.backbone.text, name, "{}.", self.context_length) for name in task.class_names]

    def stored_names(self) -> list[Tokens]:
        """Of every finished task's classes in turn."""
        rows = (row for tensors in self.task_tensors for row in tensors.get_buffer("tokens").tolist())
        return [[token for token in row if token != _PADDING] for row in rows]


def text_cosines(features: Tensor, texts: Tensor) -> Tensor:
    """Each image [images, size] against its own texts [images, names, size]."""
    return F.cosine_similarity(features.unsqueeze(1), texts, dim=-1)
