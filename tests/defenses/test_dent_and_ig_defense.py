import copy
from types import SimpleNamespace

import torch
from torch import nn

from bench.machine import devices
from tests import helpers, models
from tests.defenses.building import IMAGES, defended, smooth_network
from tests.helpers import MODELS, run


def test_ig_defense_is_the_papers_rule():
    network = smooth_network()
    images, labels = models.toy_data(200)
    module, state = defended("ig-defense", network, (images, labels))
    features = network[:-1]
    head = network[-1]
    masks = torch.zeros(10, 72)
    for label in range(10):
        activity = features(images[labels == label]).abs().mean(0)
        importance = head.weight[label].abs() * activity
        masks[label, importance.argsort(descending=True)[:7]] = 1
    with devices.seeded(0):
        guess = (100 * network(IMAGES + 4 / 255 * torch.randn_like(IMAGES))).softmax(1)
    with devices.seeded(0):
        assert torch.allclose(module(IMAGES), head(features(IMAGES) * (guess @ masks)), atol=1e-5)
    assert state["k"] == 7


def test_dent_is_a_network_for_each_image_trained_by_adamod():
    network = smooth_network()
    copies = [copy.deepcopy(network).double() for _ in IMAGES]
    norms = [layer for own_network in copies for layer in own_network if isinstance(layer, nn.BatchNorm2d)]
    parameters = [parameter.requires_grad_() for layer in norms for parameter in layer.parameters()]
    means = [SimpleNamespace(gradient=0, square=0, rate=0) for _ in parameters]

    def predict():
        return torch.cat([own_network(image[None].double()) for own_network, image in zip(copies, IMAGES, strict=True)])

    def entropy(probabilities):
        return -(probabilities * (probabilities + 1e-5).log()).sum(-1)

    for step in range(1, 7):
        probabilities = predict().softmax(1)
        loss = entropy(probabilities).mean() - entropy(probabilities.mean(0))
        for parameter, gradient, mean in zip(parameters, torch.autograd.grad(loss, parameters), means, strict=True):
            mean.gradient = 0.99 * mean.gradient + 0.01 * gradient
            mean.square = 0.999 * mean.square + 0.001 * gradient**2
            rate = 0.006 * (1 - 0.999**step) ** 0.5 / (1 - 0.99**step) / (mean.square.sqrt() + 1e-8)
            mean.rate = 0.6 * mean.rate + 0.4 * rate
            parameter.data -= torch.minimum(rate, mean.rate) * mean.gradient
    module, _ = defended("dent@batch=12", network)
    expected = predict().float()
    assert torch.allclose(module(IMAGES), expected, atol=1e-4)
    assert (expected - network(IMAGES)).abs().max() > 0.01


def test_dent_starts_afresh_for_each_batch():
    module, _ = defended("dent@batch=12", smooth_network())
    _, second_batch = module(torch.cat([1 - IMAGES, IMAGES])).split(12)
    assert torch.equal(second_batch, module(IMAGES))


def test_a_defence_whose_unit_is_a_batch_is_judged_in_its_own_batches_whatever_the_run(toy):
    flags = [*toy, "--models", f"{MODELS}:convolutional", "--attacks", "none", "--defenses", "dent@batch=40@rate=0.3"]
    run(*flags, "--n", 50, "--batch-size", 7)
    with devices.seeded(0):
        network = models.convolutional().eval().requires_grad_(False)
    images, _ = models.toy_data(1200)
    module, _ = defended("dent@batch=40@rate=0.3", network)
    expected = module(images[:80]).argmax(1)[:50]
    assert not expected.equal(network(images[:50]).argmax(1))
    assert helpers.samples().prediction.tolist()[50:] == expected.tolist()
