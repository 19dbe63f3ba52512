"""The public names. Import them from `continual_prompts`."""

from .backbones.backbone import Backbone
from .backbones.prompts import Prefix, PromptTokens
from .benchmark.runner import run_benchmark
from .data.images.inputs import UnreadableImageError
from .data.labelled import LabelledImages
from .data.loading import load_images
from .data.passes import TaskData
from .editing.corrections import MendingReport
from .evaluation.comparison import Comparison, Disagreement
from .evaluation.report import Confusion, Coverage, EvaluationReport, Validation, WrongAnswer
from .evaluation.thresholds import CalibrationReport
from .learning.active_task import HeldOutAccuracy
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
from .methods.continual_lora import ContinualLoraConfig
from .methods.protps import ProTPSConfig
from .methods.rainbow import RainbowPromptConfig
from .methods.registry import register_method
from .model import AutoContinualModel, ContinualModel, get_continual_model
from .predicting.outputs import ContinualOutput, Prediction
from .reports.comparison_page import write_comparison_page
from .reports.pages import write_evaluation_page
from .reports.results import BenchmarkResults
from .reports.survey_page import write_survey_page
from .serving.explanation import explain
from .serving.exported import ExportedModel
from .serving.onnx_export import export_onnx
from .serving.pipeline import pipeline
from .several import combine, compare
from .state.task import Task
from .survey.findings import Survey
from .trainer import ContinualTrainer, DropError, TaskReport
from .training.config import TrainingConfig
from .training.forecast import Forecast
