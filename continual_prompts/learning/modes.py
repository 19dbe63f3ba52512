"""A model learns in one of three modes, which is chosen once, when the model is made."""

from typing import Any, NamedTuple

from ..classifiers.base import Classifier
from ..classifiers.gaussian import GaussianClassifier
from ..classifiers.ridge import RidgeClassifier, random_signs
from ..classifiers.scaled import ScaledClassifier, TwoPassClassifier
from ..methods.abilities import Reconsiders
from ..methods.base import Method
from ..predicting.predictor import GlancingPredictor, OnePassPredictor, Predictor, SecondPassPredictor
from ..state.model_state import ModelState
from .active_task import ActiveTask, FirstTaskAdapts
from .every_task import EveryTaskAdapts


class Mode(NamedTuple):
    """All in which the modes differ."""

    task: type[ActiveTask]  # how a task is learned
    predictor: type[Predictor]
    empty_state: ModelState  # from before the first task


def mode_for(method: Method[Any]) -> Mode:
    config = method.config
    if config.uses_own_classifier:
        return Mode(ActiveTask, Predictor, ModelState())
    uniform_priors = config.priors == "uniform"
    classifier: Classifier = GaussianClassifier(uniform_priors, method.feature_parts)
    if config.classifier == "statistics":
        projection = random_signs(method.backbone.image.feature_size, config.projection_size or 0)
        classifier = RidgeClassifier(projection, uniform_priors)
    if method.prompts_images and not config.adapt_every_task:
        return Mode(FirstTaskAdapts, SecondPassPredictor, ModelState(classifier=TwoPassClassifier(2 * (classifier,))))
    if config.glance_size:
        glance = ScaledClassifier((GaussianClassifier(uniform_priors, method.parts_of("glance")),))
        empty = ScaledClassifier((classifier,), glance=glance)
        return Mode(EveryTaskAdapts, GlancingPredictor, ModelState(classifier=empty))
    return Mode(
        EveryTaskAdapts if config.adapt_every_task else FirstTaskAdapts,
        SecondPassPredictor if isinstance(method, Reconsiders) else OnePassPredictor,
        ModelState(classifier=ScaledClassifier((classifier,))),
    )
