import numpy as np
import pytest
import torch
from torch import nn

from attacks.base import Context, Threat
from attacks.search import line
from attacks.search.radius import RadiusSearch
from attacks.target import Target
from attacks.threats.norms import NORMS
from tests.helpers import exact_radii


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("start", [1e-4, 0.02, 0.4])
def test_the_line_search_ends_just_past_the_boundary_from_either_side(norm, start):
    geometry = NORMS[norm]
    images = torch.full((3, 1, 4, 4), 0.5)
    boundaries = torch.tensor([0.003, 0.05, 0.2])

    def breaks(rows, points):
        return geometry.length(points - images[rows]) > boundaries[rows]

    points = images + start * geometry.noise(images.shape)
    found, lengths = line.shortest(breaks, geometry, images, points, torch.full((3,), 0.1))
    assert lengths.tolist() == pytest.approx([0.003, 0.05, torch.inf], rel=2e-3)
    assert breaks(torch.arange(3), found).tolist() == [True, True, False]


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.2), ("L2", 0.4), ("L1", 0.3)])
def test_the_search_finds_a_linear_models_radii(norm, eps):
    layer = nn.Linear(100, 7).requires_grad_(False)
    images = 0.4 + 0.2 * torch.rand(40, 1, 10, 10)
    layer.bias -= 0.5 * layer.weight.sum(1)
    model = Target([nn.Sequential(nn.Flatten(), layer)], 64)
    labels = model(images).argmax(1)
    search = RadiusSearch(model, images, labels, Context(Threat(norm, eps), 0, 7))
    search.run()
    exact = exact_radii(layer, images, labels, norm)
    measurable = (exact < 0.99 * eps) & (exact > 0.02 * exact.mean())
    assert measurable.sum() > 5
    assert np.all(search.radii.numpy() >= exact)
    assert search.radii.numpy()[measurable] == pytest.approx(exact[measurable], rel=0.01)
