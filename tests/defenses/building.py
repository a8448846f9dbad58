"""Fits and wraps a defence with no run around it."""

from types import SimpleNamespace

from torch import nn

from bench.config import registry
from bench.models.classifier import Classifier, Passes, find_head
from tests import models

IMAGES, LABELS = models.toy_data(12)


def smooth_network():
    layers = [nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh()]
    for inputs, outputs in ((3, 4), (4, 5), (5, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.Tanh()]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 10))
    for layer in network:
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.data.uniform_(0.5, 1.5)
            layer.bias.data.uniform_(-0.5, 0.5)
    network(IMAGES)  # sets the statistics
    return network.eval().requires_grad_(False)


def as_model(network):
    return Classifier(network, find_head(network, IMAGES[:2]), Passes())


def training(model, images, labels):
    return SimpleNamespace(
        features=model.features(images), labels=labels, images_at=images.__getitem__, progress=lambda steps, _: steps
    )


def defended(name, network, train=(IMAGES, LABELS)):
    defense = registry.DEFENSES.build(name)
    model = as_model(network)
    state = defense.fit(model, training(model, *train))
    return defense.wrap(model, state), state


def seen_by_model(name, images):
    return registry.DEFENSES.build(name).wrap(nn.Identity(), {})(images)
