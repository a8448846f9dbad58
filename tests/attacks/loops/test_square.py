import pytest
import torch
from pyautoattack.square import SquareAttack

from attacks.base import Context, Threat
from attacks.library import Square
from attacks.target import Target
from bench.data.sources import digits
from bench.machine import devices
from bench.models.loaders import demo


@pytest.mark.parametrize("norm", ["L2", "L1"])
@pytest.mark.parametrize("size", [(24, 32), (32, 24), (24, 24), (12, 12)])
def test_square_breaks_images_of_sizes_that_the_library_fails_on(norm, size):
    def brightness(images):
        return torch.stack([images[:, :, :9, :9].mean((1, 2, 3)), torch.full((len(images),), 0.4999)], 1)

    images = torch.full((3, 3, *size), 0.5)
    threat = Threat(norm, 3.0)
    labels = torch.zeros(3, dtype=torch.long)
    points = Square(300).run(Target([brightness], 9), images, labels, Context(threat, 0, 2))
    assert threat.admits(points, images).all()
    assert (brightness(points).argmax(1) != labels).all()


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.1), ("Linf", 0.25), ("Linf", 0.9), ("L2", 1.0), ("L1", 4.0)])
def test_square_returns_the_librarys_images_bit_for_bit(norm, eps):
    model = demo.model().requires_grad_(False)
    images = digits("test").images()[:7]
    labels = digits("test").labels[:7]
    library = SquareAttack(model, norm=norm, eps=eps, n_queries=600, seed=3, resc_schedule=False)
    with devices.seeded(0):
        ours = Square(600).run(Target([model], 100), images, labels, Context(Threat(norm, eps), 3, 10))
        assert torch.equal(ours, library.perturb(images, labels).clamp(0, 1))
    if eps > 0.1:  # at 0.1, Square may break none of these images
        assert not torch.equal(ours, images)
