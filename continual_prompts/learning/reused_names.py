"""A task that uses a known class's name for something else would ruin that class, so it is refused."""

import torch

from ..data.images.preprocessing import Preprocessing
from ..data.passes import TaskImages
from ..predicting.predictor import Predictor
from ..utils.processes import Processes
from .plan import TaskPlan

JUDGED_IMAGES = (5, 24)  # of a class: with fewer they may be corrections, and more would tell nothing new
STRANGE_ACCURACY = 1 / 3
STRANGE_RANK = 0.15  # the share of the other classes that fit its images better; by chance it is a half
STRANGE_CLASSES = 1 / 3  # a new camera makes about one class in twenty look strange
FAMILIAR_ACCURACY = 0.9
FEW_CLASSES = 3  # among so few, other things often get the right name by chance
FAR = 1.5  # times the distance at which a class's own images lie


def refuse_reused_names(
    predictor: Predictor, plan: TaskPlan, preprocessing: Preprocessing, processes: Processes
) -> None:
    """Refuse if many returning classes look strange to the model, or any does while the others look as they did."""
    state = plan.before
    data = TaskImages(plan.taught, plan.labels, preprocessing, predictor.method.backbone.device, processes)
    least, most = JUDGED_IMAGES
    judged = {}
    for label in data.labels[data.labels < len(state.class_names)].unique().tolist():
        rows = (plan.is_new & (data.labels == label)).nonzero().flatten().tolist()
        if len(rows) >= least and state.class_names[label] not in state.named_classes:  # a name alone may mislead
            judged[state.class_names[label]] = rows[:: 1 + (len(rows) - 1) // most]
    if not judged:
        return
    rows = [row for own in judged.values() for row in own]
    others = max(1, len(state.class_names) - 1)
    answers = data.encode(lambda pixel_values: torch.column_stack(predictor.answer(pixel_values)[:2]), rows)
    logits, distances = answers[:, :-1], answers[:, -1]
    sizes = [len(own) for own in judged.values()]
    ranks = ((logits > logits.gather(1, data.labels[rows, None])).sum(dim=1) / others).split(sizes)
    accuracies = torch.stack([(own == 0).float().mean() for own in ranks])
    is_strange = (accuracies < STRANGE_ACCURACY) & (torch.stack([own.mean() for own in ranks]) > STRANGE_RANK)
    if len(state.class_names) <= FEW_CLASSES:  # a new camera is as far, so only a mere number is doubted for that
        is_far = torch.stack([own.median() > FAR for own in distances.split(sizes)])
        is_strange |= is_far & torch.tensor([name.isdecimal() for name in judged])
    stand_out = is_strange.any() and accuracies[~is_strange].mean() >= FAMILIAR_ACCURACY
    if stand_out or is_strange.sum() >= STRANGE_CLASSES * len(judged):
        names = [repr(name) for name, strange in zip(judged, is_strange, strict=True) if strange]
        more = f" and {len(names) - 20} more" if len(names) > 20 else ""
        raise ValueError(
            f"The new images of {', '.join(names[:20])}{more} do not look like what the model has learned under "
            "that name, so nothing was learned. If they are other things, as when each task numbers its classes from "
            "0, give them new names. If they are the same, use --same-classes or same_classes=True."
        )
