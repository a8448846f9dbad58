import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.config import registry
from bench.machine import devices
from bench.models.classifier import Classifier, Head, Passes
from defenses.soap import Soap
from tests import models
from tests.defenses.building import IMAGES, as_model, defended, smooth_network


def test_soap_is_eleven_separate_runs():
    network = nn.Sequential(nn.Flatten(), nn.Linear(256, 16), nn.Tanh(), nn.Linear(16, 10)).double()
    images = torch.rand(4, 1, 16, 16).double()
    step = 4 / 255

    def loss(x):
        crop = F.interpolate(x[..., 1:15, 1:15].flip(3), 16)
        return F.mse_loss(network(x), network(crop))

    defense = registry.DEFENSES.build("soap").wrap(Classifier(network, Head("3"), Passes()), {})
    for image, result in zip(images[:, None], defense(images), strict=True):
        ends = []
        for budget in range(11):
            delta = torch.zeros_like(image)
            for _ in range(5):
                (gradient,) = torch.autograd.grad(loss(image + delta.requires_grad_()), delta)
                delta = (delta.detach() - step * gradient.sign()).clamp(-budget * step, budget * step)
                delta = (image + delta).clamp(0, 1) - image
            ends.append(image + delta)
        assert torch.allclose(result, network(min(ends, key=loss))[0])
        assert not torch.allclose(result, network(image)[0])


def test_aid_trains_and_purifies_as_a_plain_loop_does():
    network = smooth_network()
    images, labels = models.toy_data(300)
    radius = 8 / 255
    with devices.seeded(0):
        module, state = defended("aid", network, (images, labels))

    def channel_means(x):
        return torch.cat([network[:3](x).mean((2, 3)), network[:6](x).mean((2, 3))], 1)

    def pgd(score, x, step):
        delta = torch.zeros_like(x)
        for _ in range(10):
            (gradient,) = torch.autograd.grad(score(x + delta.requires_grad_()).sum(), delta)
            delta = (delta.detach() + step * gradient.sign()).clamp(-radius, radius)
        return delta

    with devices.seeded(0):
        batches = torch.randperm(300).split(128)
        centre = channel_means(images[batches[0]]).mean(0)
        scale = channel_means(images[batches[0]]).std(0, correction=0)
        mlp = nn.Sequential(nn.Linear(7, 128), nn.ReLU(), nn.Linear(128, 1))
        optimizer = torch.optim.SGD(mlp.parameters(), lr=0.01, momentum=0.9, weight_decay=2e-4)
        for rows in batches:
            x = images[rows]
            y = labels[rows]
            clean_share = torch.rand(len(rows), 1, 1, 1)
            delta = pgd(lambda x, y=y: F.cross_entropy(network(x), y), x, 1 / 255)
            mixed = clean_share * x + (1 - clean_share) * (x + 1.5 * delta).clamp(0, 1)
            scores = mlp((channel_means(mixed) - centre) / scale)
            optimizer.zero_grad()
            F.binary_cross_entropy(scores.sigmoid().flatten(), clean_share.flatten()).backward()
            optimizer.step()
    assert torch.allclose(state["mlp.2.weight"], mlp[2].weight, atol=1e-5)
    # Three steps of the weight decay shrink it by 1.1e-5.
    assert float(state["mlp.0.weight"].norm() / mlp[0].weight.detach().norm()) == pytest.approx(1, abs=4e-6)
    expected = network(IMAGES + pgd(lambda x: mlp((channel_means(x) - centre) / scale), IMAGES, 2 / 255))
    assert (module(IMAGES) - expected).abs().median() < 1e-4
    assert (network(IMAGES) - expected).abs().median() > 1e-3  # so the purification shows


class TwoPatchSizes(nn.Module):
    def __init__(self):
        super().__init__()
        self.small = nn.Conv2d(1, 10, 2, 2)
        self.large = nn.Conv2d(1, 10, 3, 3)

    def forward(self, images):
        return self.small(images).amax((2, 3)) + self.large(5 * F.interpolate(images, 12, mode="bicubic")).amax((2, 3))


@pytest.mark.parametrize(
    ("layers", "refused"),
    [
        ([nn.Conv2d(1, 4, 3, 3), nn.Flatten(2), nn.TransformerEncoderLayer(4, 1, 4, batch_first=True)], True),
        ([nn.Conv2d(1, 1, 1), nn.Conv2d(1, 4, 3, 3)], True),  # a normalisation, then patches
        ([TwoPatchSizes()], True),
        ([nn.Conv2d(1, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 3)], False),
        ([nn.Conv2d(1, 1, 1), nn.InstanceNorm2d(1), nn.ReLU(), nn.Conv2d(1, 4, 3)], False),
    ],
)
def test_aid_refuses_a_model_whose_convolutions_show_it_only_the_mean_colour(layers, refused):
    model = as_model(nn.Sequential(*layers, nn.Flatten()).eval())
    reason = registry.DEFENSES.build("aid").unsuited(model, (1, 6, 6))
    if refused:
        assert "vision transformer" in reason
    else:
        assert reason is None


def test_soap_with_a_batch_gives_all_its_images_the_budget_with_the_lowest_mean_loss():
    images, _ = models.toy_data(20)
    shared = Soap(batch=20).wrap(models.linear(), {})
    ends = [images]
    for budget in range(1, 6):
        point = images
        for _ in range(5):
            point = shared._step(point, images, budget)
        ends.append(point)
    best = min(ends, key=lambda point: float(shared._consistency_loss(point).mean().detach()))
    assert torch.allclose(shared(images), models.linear()(best), atol=1e-4)
    assert not torch.allclose(shared(images), Soap().wrap(models.linear(), {})(images), atol=1e-4)
