"""Which images to label. With few labels, covering the heap beats asking about the unsure images."""

import torch
from torch import Tensor

SHARPNESS = 4.0  # of the kernel


def covering(points: Tensor, covered: Tensor, budget: int) -> list[int]:
    """MaxHerding (Bae et al., 2024): each pick is the unit vector that most raises how well all are covered.

    `covered` [points] tells how well each is so far, from 0 to 1.
    """
    kernel = (points @ points.T).sub_(1).mul_(SHARPNESS).exp_()
    gains = (kernel - covered.unsqueeze(1)).clamp_(min=0).sum(dim=0)
    picks = []
    for _ in range(min(budget, len(points))):
        pick = int(gains.argmax())
        picks.append(pick)
        rows = kernel[pick] > covered
        raised = (kernel[pick] - covered)[rows].unsqueeze(1)
        gains -= (kernel[rows] - covered[rows].unsqueeze(1)).clamp_(min=0).minimum(raised).sum(dim=0)
        gains[pick] = -torch.inf
        covered = covered.maximum(kernel[pick])
    return picks
