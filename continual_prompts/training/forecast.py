"""How long a task will take."""

import time
from dataclasses import dataclass

from accelerate import Accelerator

from ..data.images.preprocessing import Preprocessing
from ..data.passes import TaskImages
from ..learning.modes import Mode
from ..learning.plan import TaskPlan
from ..predicting.predictor import Predictor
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


def forecast(
    predictor: Predictor,
    mode: Mode,
    preprocessing: Preprocessing,
    plan: TaskPlan,
    config: TrainingConfig,
    accelerator: Accelerator,
) -> Forecast:
    if not plan.images:
        return Forecast(0, 0.0)
    method = predictor.method
    recipe = config.applied_to(method.recipe)
    accumulation = config.gradient_accumulation_steps or accelerator.gradient_accumulation_steps
    images_per_step = recipe.batch_size * accumulation * accelerator.num_processes
    images = mode.task.images_to_train_on(method, plan)
    steps = config.step_count(recipe, images, images_per_step) if images else 0
    glance = ((method.config.glance_size or 0) / preprocessing.size) ** 2  # its cost, in passes
    passes = (2 if steps else 1) * (1 + glance) * len(plan.taught)
    passes += steps * min(images, images_per_step) * method.step_cost
    solving = SOLVING * sum(sum(method.parts_of(look)) ** 3 for look in method.looks)
    return Forecast(
        steps, solving + passes * _seconds_per_pass(predictor, preprocessing, plan) / accelerator.num_processes
    )


def _seconds_per_pass(predictor: Predictor, preprocessing: Preprocessing, plan: TaskPlan) -> float:
    device = predictor.method.backbone.device
    images = TaskImages(plan.taught, plan.labels, preprocessing, device, Processes())
    rows = range(min(len(images), quickest_batch_size(device)))
    images.encode(predictor.queries, rows[:1])  # a first call is slower
    started = time.perf_counter()
    images.encode(predictor.queries, rows)
    return (time.perf_counter() - started) / len(rows)
