import copy

import torch
from torch import nn

from bench.machine import devices
from tests import helpers, models
from tests.defenses.building import IMAGES, defended, smooth_network
from tests.helpers import MODELS, run


def test_ig_defense_is_the_papers_rule():
    network = smooth_network()
    train = models.toy_data(200)
    module, state = defended("ig-defense", network, train)
    features = network[:-1]
    head = network[-1]
    masks = torch.zeros(10, 72)
    for label in range(10):
        activity = features(train[0][train[1] == label]).abs().mean(0)
        for unit in sorted(range(72), key=lambda unit: -abs(head.weight[label, unit]) * activity[unit])[:7]:
            masks[label, unit] = 1
    with devices.seeded(0):
        guess = (100 * network(IMAGES + 4 / 255 * torch.randn_like(IMAGES))).softmax(1)
    with devices.seeded(0):
        assert torch.allclose(module(IMAGES), head(features(IMAGES) * (guess @ masks)), atol=1e-5)
    assert state["k"] == 7


def test_dent_is_a_network_for_each_image_trained_by_adamod():
    network = smooth_network()
    copies = [copy.deepcopy(network).double() for _ in IMAGES]
    norms = [layer for each in copies for layer in each if isinstance(layer, nn.BatchNorm2d)]
    parameters = [parameter.requires_grad_() for layer in norms for parameter in layer.parameters()]
    moments = [[0, 0, 0] for _ in parameters]

    def predict():
        return torch.cat([each(image[None].double()) for each, image in zip(copies, IMAGES, strict=True)])

    for t in range(1, 7):
        p = predict().softmax(1)
        loss = -(p * (p + 1e-5).log()).sum(1).mean() + (p.mean(0) * (p.mean(0) + 1e-5).log()).sum()
        for parameter, g, moment in zip(parameters, torch.autograd.grad(loss, parameters), moments, strict=True):
            moment[:2] = 0.99 * moment[0] + 0.01 * g, 0.999 * moment[1] + 0.001 * g * g
            rate = 0.006 * (1 - 0.999**t) ** 0.5 / (1 - 0.99**t) / (moment[1].sqrt() + 1e-8)
            moment[2] = 0.6 * moment[2] + 0.4 * rate
            parameter.data -= torch.minimum(rate, moment[2]) * moment[0]
    module = defended("dent@batch=12", network)[0]
    expected = predict().float()
    assert torch.allclose(module(IMAGES), expected, atol=1e-4)
    assert (expected - network(IMAGES)).abs().max() > 0.01
    assert torch.equal(module(torch.cat([1 - IMAGES, IMAGES]))[12:], module(IMAGES))  # it resets for each batch


def test_a_defence_whose_unit_is_a_batch_is_judged_in_its_own_batches_whatever_the_run(toy):
    flags = [*toy, "--models", f"{MODELS}:convolutional", "--attacks", "none", "--defenses", "dent@batch=40@rate=0.3"]
    run(*flags, "--n", 50, "--batch-size", 7)
    with devices.seeded(0):
        network = models.convolutional().eval().requires_grad_(False)
    images = models.toy_data(1200)[0][:80]
    expected = defended("dent@batch=40@rate=0.3", network)[0](images).argmax(1)[:50]
    assert helpers.samples().prediction.tolist()[50:] == expected.tolist() != network(images[:50]).argmax(1).tolist()
