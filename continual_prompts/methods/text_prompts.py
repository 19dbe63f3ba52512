"""What the methods share that put learned prompts before class names."""

from abc import abstractmethod
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones.text import Tokens
from ..data.passes import TaskData
from ..state.task import Task
from ..utils.tensors import Tensors
from .base import Learner, Method
from .class_text import DEFAULT_CLIP, TextMethodConfig

Config = TypeVar("Config", bound=TextMethodConfig)

_PADDING = -1


class TextPromptMethod(Method[Config]):
    """Each task stores its learner's parameters, and its names' `tokens`, which a later renaming does not change."""

    default_base = DEFAULT_CLIP
    reads_text = True

    @property
    @abstractmethod
    def context_length(self) -> int:
        """The number of learned tokens before a name."""

    def check_task(self, task: Task) -> None:
        self.name_tokens(task)

    def end_task(self, task: Task, data: TaskData, learner: Learner | None) -> Tensors:
        assert learner is not None
        return learner.tensors() | {"tokens": self.padded_tokens(task)}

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
