"""What takes several models: `compare` and `combine`."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from .backbones.families import frozen_view
from .evaluation.comparison import Comparison, compared, images_to_compare
from .evaluation.exam import Examiner
from .methods.registry import build_method
from .model import ContinualModel
from .predicting.predictor import Predictor
from .transfer.combining import Site, combined_state
from .utils.devices import full_precision
from .utils.processes import Processes


def compare(a: ContinualModel, b: ContinualModel, data: Any) -> Comparison:
    """Put the same images to two models, of any bases, and tell what changes from the first to the second.

    Args:
        a: Such as last month's model.
        b: Such as this month's.
        data: Labelled images, as for `evaluate`. Or unlabelled ones, as for `survey`.

    Returns:
        The images on which they disagree. With labels, also which were fixed and broken, each class's change, and
        whether the difference is beyond chance. `write_comparison_page` draws it.

    Raises:
        ValueError: If the data cannot be read, or a model has no classes.

    Example:
        ```python
        print(compare(AutoContinualModel.from_pretrained("wildlife"), model, "photos/held-out").broken)
        ```
    """
    predictors = _predictors([a, b], "compare")
    images = images_to_compare(a.preprocessing, data, {*a.class_names, *b.class_names})
    first, second = (
        Examiner(model.preprocessing, Processes()).exam(predictor, images.checked_for(model.preprocessing))
        for model, predictor in zip((a, b), predictors, strict=True)
    )
    return compared(first, second)


def combine(models: Iterable[ContinualModel], images: Any = None, *, same_classes: bool = False) -> ContinualModel:
    """Make one model that knows all that these do. They stay as they are.

    What they share counts once, and classes of one name join.

    Args:
        models: Two or more, with one base and the same settings. They need not have begun as copies of one model.
        images: A few hundred unlabelled ones from all the models' sites, as for `survey`. They are needed unless the
            models' features are the same, as frozen ones are.
        same_classes: Whether classes of one name are sure to be the same things, however different they look.

    Returns:
        A new model, with all their tasks, on the first one's device.

    Raises:
        ValueError: If the models differ in their base or settings, their classifier is not "gaussian", a class name
            has two meanings, or images are needed and none are given.

    Example:
        ```python
        other = AutoContinualModel.from_pretrained("wildlife")
        combine([model, other], images="photos/held-out").save_pretrained("both")
        ```
    """
    models = list(models) if isinstance(models, Iterable) else []
    if len(models) < 2:
        raise ValueError("Combining takes a list of two or more models.")
    predictors = _predictors(models, "combine")
    sites = [Site(predictor.method, model.preprocessing) for model, predictor in zip(models, predictors, strict=True)]
    first = sites[0]
    with torch.inference_mode(False), full_precision(first.method.backbone.device):
        state = combined_state(sites, images, same_classes=same_classes)
        backbone = frozen_view(first.method.backbone.with_frozen_loras([]))  # so that it moves between devices alone
        combined = ContinualModel(build_method(first.method.config, backbone), copy.copy(first.preprocessing))
        combined.commit(state)
    return combined


def _predictors(models: list[ContinualModel], action: str) -> list[Predictor]:
    for model in models:
        if not isinstance(model, ContinualModel):
            raise TypeError(
                f"{action} takes models, not {model!r:.60}. Load one with AutoContinualModel.from_pretrained."
            )
    return [model.settled(action) for model in models]
