import pytest
import torch

from attacks.surrogates.uncut import Uncut


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.detach(),
        lambda x: x.data,
        lambda x: (x * 7).round() / 7,
        lambda x: torch.floor(x * 7) / 7,
        lambda x: (x * 7).round_() / 7,
        lambda x: (x * 255).to(torch.uint8).float() / 255,
        torch.no_grad()(lambda x: torch.cat([x + 1]) - 1),
    ],
)
def test_a_cut_gradient_is_made_whole_and_no_value_changes(cut):
    points = torch.rand(5, requires_grad=True)
    with Uncut():
        output = cut(points * 1)
    torch.testing.assert_close(output, cut(points.detach() * 1), atol=1e-6, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), points)[0], torch.ones(5))
