import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import gaussian_blur, rotate

from attacks.audit.pieces import Ensemble, Hidden, WayBack
from attacks.base import Context, Threat
from attacks.surrogates.jacobians.transpose import Transpose
from attacks.target import Target
from tests import models
from tests.attacks.toy import behind, watching
from tests.helpers import IMAGES, LABELS


def by_image(variant):
    def transform(images):
        return torch.cat([variant(image[None], float(image.detach().mean())) for image in images])

    return transform


def rounded(transform):
    return lambda images: (views := transform(images)) + ((views * 255).round() / 255 - views).detach()


ROLL = by_image(lambda image, mean: image.flip(-1).roll((int(24 * mean) % 3, int(12 * mean) % 4), (2, 3)))
CROP = by_image(lambda image, mean: F.interpolate(image[..., int(8 * mean) :, 2:], image.shape[2:], mode="bilinear"))
ROTATION = by_image(lambda image, mean: rotate(image, 10 * int(12 * mean), InterpolationMode.BILINEAR))
FILTER = by_image(lambda image, mean: gaussian_blur(image, [5, 1] if mean > 0.5 else [1, 5], [1.0]))
# No window holds its sources, so it takes a dense map for each branch.
FAR_APART = by_image(
    lambda image, mean: (image.flip(2) + image.roll(8, 3) if mean > 0.5 else image.flip(3) - image) / 2
)


def likeness(transform, side=16, count=6, channels=3, randomized=False):
    """Of the learned gradient and the true one, for each image."""
    means = torch.linspace(0.27, 0.69, count).view(-1, 1, 1, 1)
    images = 0.2 * torch.rand(count, channels, side, side)
    images = (images - images.mean((1, 2, 3), keepdim=True) + means).requires_grad_()
    size = images[0].numel()
    weights = torch.randn(size)
    (exact,) = torch.autograd.grad((transform(images).flatten(1) @ weights).sum(), images)
    watched = watching(transform, images.detach(), randomized)
    watched.sample = images.detach()[[0, 0, -1, -1]]  # so that the others' maps are learned as they are met
    known = images.detach() if randomized else watched.sample  # it learns only before it starts
    route = WayBack().routes(watched, known, Context(Threat("Linf", 4 / 255), 0, size))(None)
    gradient = Target([route], 8).gradient(images, lambda outputs: outputs[:, :size] @ weights)[2]
    return torch.cosine_similarity(gradient.flatten(1), exact.flatten(1))


@pytest.mark.parametrize(
    "transform",
    [ROLL, CROP, ROTATION, FILTER, rounded(ROTATION), FAR_APART],
    ids=["roll", "crop", "rotation", "filter", "bytes", "far"],
)
def test_each_image_gets_the_way_back_of_its_own_branch(transform):
    assert likeness(transform).min() > 0.95


@pytest.mark.parametrize("transform", [ROLL, CROP, ROTATION], ids=["roll", "crop", "rotation"])
def test_so_it_does_under_noise_where_the_sample_lacks_its_branch(transform):
    assert likeness(lambda images: transform(images) + 0.03 * torch.randn_like(images), randomized=True).min() > 0.95


@pytest.mark.slow
def test_it_works_at_224_pixels():
    assert likeness(ROTATION, side=224, count=3).min() > 0.95


@pytest.mark.parametrize("density", [0, 0.1, 1])
def test_a_sparse_transpose_multiplies_as_the_dense_one_does_though_rows_are_empty(density):
    matrix = torch.randn(7, 30) * (torch.rand(7, 30) < density)
    columns = torch.randn(7, 3)
    torch.testing.assert_close(Transpose(matrix.to_sparse()) @ columns, matrix.T @ columns)


def test_a_probe_costs_no_pass_of_the_network():
    watched = watching(ROLL, IMAGES)
    views = watched.look(IMAGES)[1]
    watched.peek(IMAGES[:2])
    before = watched.base.passes.forward
    assert torch.equal(watched.peek(IMAGES), views)
    assert watched.base.passes.forward == before


@pytest.mark.parametrize(("piece", "share"), [(Hidden(), 0), (Ensemble(), 0.5)], ids=["alone", "beside the model"])
def test_a_network_of_the_defences_own_is_watched_as_the_model_is(piece, share):
    second = models.fragile().requires_grad_(False)

    def twin(base, images):
        return share * base(images) + (1 - share) * second(images.flip(-1))

    model, context = behind(lambda base, images: torch.eye(10)[twin(base, images.detach()).argmax(1)])
    route = piece.routes(context.watched, IMAGES, context)(None)
    images = IMAGES[:4].clone().requires_grad_()
    (exact,) = torch.autograd.grad(twin(context.watched.base, images)[:, 0].sum(), images)
    torch.testing.assert_close(
        Target([route], 8).gradient(images, lambda outputs: outputs[:, 0])[2], exact, atol=0.02, rtol=0
    )
    assert model.fooled(model(piece.run(model, IMAGES[:20], LABELS[:20], context)[0]), LABELS[:20]).any()
