"""RainbowPrompt: Diversity-Enhanced Prompt-Evolving for Continual Learning."""

from .config import RainbowPromptConfig
from .method import RainbowPrompt
