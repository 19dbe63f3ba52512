"""How long a task will take."""

import time
from dataclasses import dataclass

from accelerate import Accelerator

from ..data.passes import TaskImages
from ..learning.plan import TaskPlan
from ..model import ContinualModel
from ..utils.devices import quickest_batch_size
from ..utils.processes import Processes
from .config import TrainingConfig

SOLVING = 1e-9  # seconds that a task's classifier takes on a usual core, for each cube of the feature's size


@dataclass(frozen=True)
class Forecast:
    """What `ContinualTrainer.forecast` expects of a task.

    Attributes:
        steps: Of the optimiser.
        seconds: For the steps and the passes over the images. Lower precision makes them fewer.

    Example:
        ```python
        print(trainer.forecast("photos/autumn").seconds / 60)
        ```
    """

    steps: int
    seconds: float


def forecast(model: ContinualModel, plan: TaskPlan, config: TrainingConfig, accelerator: Accelerator) -> Forecast:
    if not plan.images:
        return Forecast(0, 0.0)
    recipe = config.applied_to(model.method.recipe)
    accumulation = config.gradient_accumulation_steps or accelerator.gradient_accumulation_steps
    images_per_step = recipe.batch_size * accumulation * accelerator.num_processes
    images = model.mode.task.images_to_train_on(model.method, plan)
    steps = config.step_count(recipe, images, images_per_step) if images else 0
    passes = (2 if steps else 1) * len(plan.taught) + steps * min(images, images_per_step) * model.method.step_cost
    solving = SOLVING * sum(model.method.feature_parts) ** 3
    return Forecast(steps, solving + passes * _seconds_per_pass(model, plan) / accelerator.num_processes)


def _seconds_per_pass(model: ContinualModel, plan: TaskPlan) -> float:
    images = TaskImages(plan.taught, plan.labels, model.preprocessing, model.device, Processes())
    rows = range(min(len(images), quickest_batch_size(model.device)))
    images.encode(model.predictor.queries, rows[:1])  # a first call is slower
    started = time.perf_counter()
    images.encode(model.predictor.queries, rows)
    return (time.perf_counter() - started) / len(rows)
