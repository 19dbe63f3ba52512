"""The part of a distance that tells a blend of classes from one of them."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge

from continual_prompts.classifiers.gaussian import Gaussians
from continual_prompts.classifiers.misfit import PENALTY, fitted_readout
from continual_prompts.classifiers.moments import Moments
from continual_prompts.utils.metrics import auroc


@pytest.mark.parametrize("classes", [5, 30])
def test_the_readout_is_scikit_learns_ridge(classes):
    torch.manual_seed(0)
    means = torch.randn(classes, 12)
    means -= means[1:].mean(dim=0)
    readout, _ = fitted_readout(means, torch.arange(classes) > 0, spacing=torch.tensor(7.0))
    ridge = Ridge(7 * PENALTY).fit(means[1:].double(), torch.eye(classes).double()[1:])
    torch.testing.assert_close(readout, torch.from_numpy(ridge.coef_).float(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("classes", "size"), [(2, 300), (20, 300), (200, 40)])
def test_a_classs_unseen_images_lie_about_1_away(classes, size):
    gaussians, drawn, _ = world(classes, size)
    assert 0.5 < gaussians.judge(drawn())[1].median() < 1.5


def test_it_tells_blends_of_classes_better_than_the_mahalanobis_distance():
    gaussians, drawn, means = world(30, 300)
    known, blends = drawn(), drawn((means + means.roll(1, dims=0)) / 2)
    with_misfit, without = (
        auroc(-one.judge(known)[1], -one.judge(blends)[1])
        for one in (gaussians, gaussians._replace(readout=torch.empty(0)))
    )
    assert with_misfit > without + 0.1


def world(classes, size):
    """Gaussians of some classes, a way to draw further images, and the true means. Some images are noisier."""
    torch.manual_seed(0)
    means = 2 + 0.7 * torch.randn(classes, size)
    labels = torch.arange(classes).repeat(20)

    def drawn(means=means):
        return F.normalize(means[labels] + (0.7 + 0.6 * torch.rand(len(labels), 1)) * torch.randn(len(labels), size))

    return Gaussians.solve(Moments.of(drawn(), labels, classes)), drawn, means
