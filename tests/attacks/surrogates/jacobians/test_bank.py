"""Defences that choose their transformation by the image's mean brightness."""

import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import gaussian_blur, rotate

from attacks.audit.adaptive import WayBack
from attacks.base import Context, Threat
from tests.attacks.surrogates.jacobians.cosines import cosines_with_true_gradient
from tests.attacks.toy import watching


def by_brightness(variant):
    """Turns a function of one image and its mean into a transformation of a batch."""

    def transform(images):
        return torch.cat([variant(image[None], float(image.detach().mean())) for image in images])

    return transform


@by_brightness
def rolled(image, mean):
    return image.flip(-1).roll((int(24 * mean) % 3, int(12 * mean) % 4), (2, 3))


@by_brightness
def cropped(image, mean):
    return F.interpolate(image[..., int(8 * mean) :, 2:], image.shape[2:], mode="bilinear")


@by_brightness
def rotated(image, mean):
    return rotate(image, 10 * int(12 * mean), InterpolationMode.BILINEAR)


@by_brightness
def filtered(image, mean):
    return gaussian_blur(image, [5, 1] if mean > 0.5 else [1, 5], [1.0])


@by_brightness
def mixed_from_far_apart(image, mean):
    """No window holds a value's sources, so it takes a dense Jacobian for each branch."""
    if mean > 0.5:
        return (image.flip(2) + image.roll(8, 3)) / 2
    return (image.flip(3) - image) / 2


def rotated_to_bytes(images):
    exact = rotated(images)
    return exact + ((exact * 255).round() / 255 - exact).detach()


def cosines(transform, side=16, count=6, randomized=False):
    """Between the learned gradient and the true one, for images from dark to bright."""
    means = torch.linspace(0.27, 0.69, count).view(-1, 1, 1, 1)
    images = 0.2 * torch.rand(count, 3, side, side)
    images = images - images.mean((1, 2, 3), keepdim=True) + means
    weights = torch.randn(images[0].numel())
    watched = watching(transform, images, randomized)
    watched.sample = images[[0, 0, -1, -1]]  # so that the other images' Jacobians are learned as they are met
    known_images = images if randomized else watched.sample  # a random defence's are learned only before the attack
    context = Context(Threat("Linf", 4 / 255), 0, len(weights))
    surrogate = WayBack().build_surrogate(watched, known_images, context)
    return cosines_with_true_gradient(surrogate, transform, images, weights)


@pytest.mark.parametrize(
    "transform",
    [rolled, cropped, rotated, filtered, rotated_to_bytes, mixed_from_far_apart],
    ids=["roll", "crop", "rotation", "filter", "bytes", "far"],
)
def test_each_image_gets_the_jacobian_of_its_own_branch(transform):
    assert cosines(transform).min() > 0.95


@pytest.mark.parametrize("transform", [rolled, cropped, rotated], ids=["roll", "crop", "rotation"])
def test_a_random_defences_branches_are_learned_though_the_sample_lacks_them(transform):
    def noisy(images):
        return transform(images) + 0.03 * torch.randn_like(images)

    assert cosines(noisy, randomized=True).min() > 0.95


@pytest.mark.slow
def test_local_jacobians_are_learned_at_224_pixels():
    assert cosines(rotated, side=224, count=3).min() > 0.95
