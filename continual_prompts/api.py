"""The public names. Import them from `continual_prompts`."""

from .backbones import Prefix, PromptTokens
from .data.sources import load_images
from .methods.base import Learner, Method
from .methods.baselines import (
    AttriCLIPConfig,
    CodaPromptConfig,
    ConvPromptConfig,
    CoOpConfig,
    CPromptConfig,
    DualPromptConfig,
    DualPromptPGPConfig,
    HiDePromptConfig,
    L2PConfig,
    RanPACConfig,
    SimpleCILConfig,
    ZeroShotCLIPConfig,
)
from .methods.config import MethodConfig, Recipe
from .methods.protps import ProTPSConfig
from .methods.rainbow import RainbowPromptConfig
from .methods.registry import register_method
from .model import AutoContinualModel, ContinualModel, get_continual_model
from .serving.onnx_export import export_onnx
from .training.config import TrainingConfig
from .training.trainer import ContinualTrainer

__all__ = [
    "AttriCLIPConfig",
    "AutoContinualModel",
    "CPromptConfig",
    "CoOpConfig",
    "CodaPromptConfig",
    "ContinualModel",
    "ContinualTrainer",
    "ConvPromptConfig",
    "DualPromptConfig",
    "DualPromptPGPConfig",
    "HiDePromptConfig",
    "L2PConfig",
    "Learner",
    "Method",
    "MethodConfig",
    "Prefix",
    "ProTPSConfig",
    "PromptTokens",
    "RainbowPromptConfig",
    "RanPACConfig",
    "Recipe",
    "SimpleCILConfig",
    "TrainingConfig",
    "ZeroShotCLIPConfig",
    "export_onnx",
    "get_continual_model",
    "load_images",
    "register_method",
]
