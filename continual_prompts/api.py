"""The public names. Import them from `continual_prompts`."""

from .data.sources import load_images
from .methods.config import MethodConfig
from .methods.protps import ProTPSConfig
from .methods.rainbow import RainbowPromptConfig
from .methods.ranpac import RanPACConfig
from .methods.registry import register_method
from .methods.simplecil import SimpleCILConfig
from .methods.zero_shot import ZeroShotCLIPConfig
from .model import AutoContinualModel, ContinualModel, get_continual_model
from .training.config import TrainingConfig
from .training.trainer import ContinualTrainer

__all__ = [
    "AutoContinualModel",
    "ContinualModel",
    "ContinualTrainer",
    "MethodConfig",
    "ProTPSConfig",
    "RainbowPromptConfig",
    "RanPACConfig",
    "SimpleCILConfig",
    "TrainingConfig",
    "ZeroShotCLIPConfig",
    "get_continual_model",
    "load_images",
    "register_method",
]
