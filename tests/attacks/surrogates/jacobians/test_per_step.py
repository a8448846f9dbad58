"""Jacobians that are measured at every step, behind a median filter."""

import pytest
import torch

from attacks.audit.adaptive import EOT_DRAWS, ExactWayBack, LocalWayBack, WayBack
from attacks.base import Context, Threat
from defenses.squeeze import median
from tests.attacks.surrogates.jacobians.cosines import cosines_with_true_gradient
from tests.attacks.toy import watching

CONTEXT = Context(Threat("Linf", 0.1), 0, 400)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_the_corrected_jacobian_beats_the_mean_one_which_is_only_a_blur(noise):
    images = 0.1 + 0.8 * torch.rand(8, 1, 20, 20)
    weights = torch.randn(400)
    watched = watching(lambda images: median(images) + noise * torch.randn_like(images), images, randomized=noise > 0)

    def mean_cosine(attack):
        surrogate = attack.build_surrogate(watched, images, CONTEXT)
        return cosines_with_true_gradient(surrogate, median, images, weights, EOT_DRAWS if noise else 1).mean()

    assert mean_cosine(WayBack()) + 0.15 < mean_cosine(LocalWayBack())


def test_the_fresh_jacobian_is_the_true_one_for_two_inputs_behind_a_branch_and_a_median():
    def two_inputs(images):
        is_bright = images.mean((1, 2, 3), keepdim=True) > 0.5
        moved = torch.where(is_bright, images.roll(3, 2), images.flip(3))
        return torch.cat([median(moved), median(images).flip(2)])

    images = 0.2 + 0.6 * torch.rand(4, 1, 20, 20) + torch.tensor([-0.1, 0.1] * 2).view(-1, 1, 1, 1)
    weights = torch.randn(400)
    surrogate = ExactWayBack().build_surrogate(watching(two_inputs, images), images, CONTEXT)
    assert cosines_with_true_gradient(surrogate, two_inputs, images, weights).min() > 0.98


@pytest.mark.parametrize(
    "transform", [lambda x: x.flip(3), lambda x: median((x * 7).round() / 7)], ids=["linear", "rounded"]
)
def test_the_fresh_jacobian_is_not_paid_for_where_one_matrix_holds_or_small_probes_move_nothing(transform):
    images = torch.rand(4, 1, 20, 20)
    assert ExactWayBack().build_surrogate(watching(transform, images), images, CONTEXT) is None
