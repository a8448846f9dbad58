import pytest
import torch
from scipy import stats
from torch import nn

from attacks.threats.criterion import ACCEPTED_MISTAKE, REFUSED
from defenses.smoothing import Smoothing


def first_pixel(images):
    """Two classes, with the boundary at 0.5."""
    return torch.stack([0.5 - images[:, 0, 0, 0], images[:, 0, 0, 0] - 0.5], 1)


def images_at(distances):
    """One-pixel images at these distances from the boundary."""
    return (0.5 + distances).view(-1, 1, 1, 1)


def test_radii_pass_the_true_distance_only_as_often_as_the_level_allows():
    distances = torch.linspace(0.02, 0.15, 3000)
    classes, radii = Smoothing(0.1, samples=1000, alpha=0.05).certify(first_pixel, {}, images_at(distances))
    assert 0.02 < (radii > distances).float().mean() < 0.06
    assert classes[radii > 0].float().mean() > 0.999


def test_radii_reach_nine_tenths_of_the_distance_where_the_draws_allow():
    distances = torch.linspace(0.06, 0.22, 100)
    _, radii = Smoothing(0.1).certify(first_pixel, {}, images_at(distances))
    assert (radii <= distances).sum() >= 99
    assert (radii >= 0.9 * distances).sum() >= 95


def test_a_point_on_the_boundary_has_no_radius_and_a_far_one_the_largest_that_the_draws_give():
    _, radii = Smoothing(0.01, samples=1000).certify(first_pixel, {}, images_at(torch.tensor([0, 0.4])))
    assert radii.tolist() == pytest.approx([0, 0.01 * stats.norm.ppf(0.001 ** (1 / 1000))])


def test_it_refuses_exactly_where_the_binomial_test_does():
    class Counted(nn.Module):
        """Image i gets i votes of 100 for class 1."""

        def forward(self, copies):
            draw = torch.arange(len(copies)) // 101
            image = torch.arange(len(copies)) % 101
            return nn.functional.one_hot((draw < image).long(), 3).float()

    answers = ACCEPTED_MISTAKE.predictions(Smoothing().wrap(Counted(), {})(torch.zeros(101, 1, 1, 1)))
    is_unclear = [stats.binomtest(votes, 100).pvalue > 0.001 for votes in range(101)]
    assert answers.tolist() == [REFUSED if is_unclear[votes] else int(votes > 50) for votes in range(101)]


@pytest.mark.parametrize(("name", "value"), [("draws", 8), ("alpha", 0), ("sigma", 0)])
def test_settings_under_which_it_cannot_work_are_refused(name, value):
    with pytest.raises(ValueError, match=name):
        Smoothing(**{name: value})
