import pytest
import torch

from attacks.surrogates.straight_through import StraightThrough

CUTS = {
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "round": lambda x: (x * 7).round() / 7,
    "floor": lambda x: torch.floor(x * 7) / 7,
    "round in place": lambda x: (x * 7).round_() / 7,
    "bytes": lambda x: (x * 255).to(torch.uint8).float() / 255,
    "no_grad": torch.no_grad()(lambda x: torch.cat([x + 1]) - 1),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_a_cut_keeps_its_values_and_gets_the_identitys_gradient(cut):
    points = torch.rand(5, requires_grad=True)
    with StraightThrough():
        output = cut(points * 1)
    (gradient,) = torch.autograd.grad(output.sum(), points)
    torch.testing.assert_close(output, cut(points.detach() * 1), atol=1e-6, rtol=0)
    torch.testing.assert_close(gradient, torch.ones(5))
