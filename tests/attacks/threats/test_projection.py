import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyautoattack import fab_projections
from pyautoattack.autopgd_base import L1_projection

from attacks.base import Threat
from attacks.threats import projection


@given(seed=st.integers(0, 10_000), eps=st.sampled_from([0.1, 3.0, 500.0]))
def test_the_l1_projection_equals_the_librarys(seed, eps):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(4, 1, 9, 9, generator=generator)
    delta = torch.randn(4, 1, 9, 9, generator=generator)
    ours = Threat("L1", eps).project(images + delta, images)
    torch.testing.assert_close(ours, images + delta + L1_projection(images, delta, eps), atol=1e-4, rtol=0)
    assert Threat("L1", eps).admits(ours, images).all()


@pytest.mark.parametrize("norm", ["linf", "l2"])
@given(seed=st.integers(0, 10_000), distance=st.sampled_from([0.01, 1, 10, 1000]))
def test_fabs_projection_equals_the_librarys(norm, seed, distance):
    generator = torch.Generator().manual_seed(seed)
    points = (1.4 * torch.rand(8, 200, generator=generator) - 0.2).clamp(0, 1)
    normals = torch.randn(8, 200, generator=generator) * (torch.rand(8, 200, generator=generator) > 0.1)
    offsets = (points * normals).sum(1) + distance * torch.randn(8, generator=generator)
    theirs = getattr(fab_projections, f"projection_{norm}")(points, normals, offsets)
    ours = getattr(projection, f"project_{norm}")(points, normals, offsets)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
