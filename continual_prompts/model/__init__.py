"""`ContinualModel`: a frozen base model, and all that it has been taught. Each module has one side of it."""

from .continual_model import AutoContinualModel, ContinualModel, get_continual_model
from .predicting import ContinualOutput, Prediction

__all__ = ["AutoContinualModel", "ContinualModel", "ContinualOutput", "Prediction", "get_continual_model"]
