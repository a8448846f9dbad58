from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from attacks.search.slopes import soft_slopes
from attacks.target import Target
from bench.models.classifier import Classifier, Head, Passes

# Each row's root mean square is 2, and then 20.
INPUTS = torch.tensor([[-2.0, 2.0], [20.0, -20.0]])
SOFT = torch.tensor([[-2.0, 2.0], [2.0, -2.0]]).sigmoid()


def values_and_slopes(model, threads=1):
    """An elementwise model's outputs at INPUTS, and its slopes there with a softness of 0.5."""
    target = Target([model] * threads, 1)
    values, _, slopes = target.gradient(INPUTS, lambda outputs: outputs.sum(1), around=partial(soft_slopes, 0.5))
    return values, slopes


@pytest.mark.parametrize(
    "rectifier",
    [
        *(torch.relu, F.relu, torch.Tensor.relu_, nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(), nn.ELU()),
        *(nn.GELU(), nn.SiLU(inplace=True), nn.Mish(), nn.Hardswish()),
        lambda x: checkpoint(torch.relu, x, use_reentrant=False),
    ],
)
def test_a_rectifier_keeps_its_value_and_gets_a_sigmoid_for_its_slope(rectifier):
    values, slopes = values_and_slopes(rectifier, threads=2)
    assert torch.equal(values, rectifier(INPUTS.clone()))
    torch.testing.assert_close(slopes, SOFT)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_soft_slopes_see_into_torchscript_however_often_that_has_run():
    script = torch.jit.script(nn.Sequential(nn.ReLU(), nn.Hardtanh(-99.0, 99.0), nn.Hardtanh(-99.0, 99.0)))
    model = Classifier(script, Head(None), Passes())
    for requires_grad in [False] * 3 + [True] * 4:
        model(INPUTS.clone().requires_grad_(requires_grad))
    _, slopes = values_and_slopes(model)
    torch.testing.assert_close(slopes, SOFT)


def test_an_operation_in_place_after_a_rectifier_keeps_its_own_slope():
    _, slopes = values_and_slopes(lambda x: F.leaky_relu(x).mul_(3))
    torch.testing.assert_close(slopes, 3 * SOFT)


def test_a_rectifier_in_place_on_a_view_stays_exact():
    def rectify_first_column(x):
        x[:, :1].relu_()
        return x

    _, slopes = values_and_slopes(rectify_first_column)
    assert slopes.tolist() == [[0, 1], [1, 1]]


def test_a_purifiers_own_gradient_stays_exact():
    def purified(x):
        return x + torch.autograd.grad(x.relu().sum(), x)[0]

    values, _ = values_and_slopes(purified)
    assert torch.equal(values, INPUTS + (INPUTS > 0))
