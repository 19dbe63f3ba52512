"""The public names. Import them from `continual_prompts`."""

from .backbones.backbone import Backbone
from .backbones.prompts import Prefix, PromptTokens
from .data.images.inputs import UnreadableImageError
from .data.labelled import LabelledImages
from .data.loading import load_images
from .data.passes import TaskData
from .editing.corrections import MendingReport
from .evaluation.report import Confusion, Coverage, EvaluationReport, WrongAnswer
from .evaluation.thresholds import CalibrationReport
from .evaluation.validation import Validation
from .learning.plan import TaskPlan
from .learning.suspects import SuspectLabel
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
from .predicting.outputs import ContinualOutput, Prediction
from .serving.onnx_export import export_onnx
from .serving.pipeline import pipeline
from .state.task import Task
from .training.config import TrainingConfig
from .training.trainer import ContinualTrainer, DropError, TaskReport

__all__ = [
    "AttriCLIPConfig",
    "AutoContinualModel",
    "Backbone",
    "Batch",
    "CPromptConfig",
    "CalibrationReport",
    "CoOpConfig",
    "CodaPromptConfig",
    "Confusion",
    "ContinualModel",
    "ContinualOutput",
    "ContinualTrainer",
    "ConvPromptConfig",
    "Coverage",
    "DropError",
    "DualPromptConfig",
    "DualPromptPGPConfig",
    "EvaluationReport",
    "HiDePromptConfig",
    "L2PConfig",
    "LabelledImages",
    "Learner",
    "MendingReport",
    "Method",
    "MethodConfig",
    "Prediction",
    "Prefix",
    "ProTPSConfig",
    "PromptTokens",
    "RainbowPromptConfig",
    "RanPACConfig",
    "Recipe",
    "SimpleCILConfig",
    "SuspectLabel",
    "Task",
    "TaskData",
    "TaskPlan",
    "TaskReport",
    "TrainingConfig",
    "UnreadableImageError",
    "Validation",
    "WrongAnswer",
    "ZeroShotCLIPConfig",
    "export_onnx",
    "get_continual_model",
    "load_images",
    "pipeline",
    "register_method",
]
