"""The public names. Import them from `continual_prompts`."""

from .backbones.backbone import Backbone
from .backbones.prompts import Prefix, PromptTokens
from .data.images.inputs import UnreadableImageError
from .data.loading import load_images
from .data.passes import TaskData
from .editing.corrections import MendingReport
from .evaluation.report import EvaluationReport
from .evaluation.thresholds import CalibrationReport
from .methods.base import Batch, Learner, Method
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
from .serving.pipeline import pipeline
from .state.task import Task
from .training.config import TrainingConfig
from .training.trainer import ContinualTrainer, TaskReport

__all__ = [
    "AttriCLIPConfig",
    "AutoContinualModel",
    "Backbone",
    "Batch",
    "CPromptConfig",
    "CalibrationReport",
    "CoOpConfig",
    "CodaPromptConfig",
    "ContinualModel",
    "ContinualTrainer",
    "ConvPromptConfig",
    "DualPromptConfig",
    "DualPromptPGPConfig",
    "EvaluationReport",
    "HiDePromptConfig",
    "L2PConfig",
    "Learner",
    "MendingReport",
    "Method",
    "MethodConfig",
    "Prefix",
    "ProTPSConfig",
    "PromptTokens",
    "RainbowPromptConfig",
    "RanPACConfig",
    "Recipe",
    "SimpleCILConfig",
    "Task",
    "TaskData",
    "TaskReport",
    "TrainingConfig",
    "UnreadableImageError",
    "ZeroShotCLIPConfig",
    "export_onnx",
    "get_continual_model",
    "load_images",
    "pipeline",
    "register_method",
]
