"""Fits and wraps a defence with no run around it."""

from types import SimpleNamespace

import torch
from torch import nn

from bench.config import registry
from bench.models.classifier import Classifier, Passes, find_head
from tests import models

IMAGES, LABELS = models.toy_data(12)


def smooth_network():
    """A random network of four convolutions with BatchNorm, and tanh so that rounding errors stay small."""
    layers = []
    for inputs, outputs in ((1, 3), (3, 4), (4, 5), (5, 2)):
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
    """The network as the harness hands it to a defence."""
    return Classifier(network, find_head(network, IMAGES[:2]), Passes())


def as_train(model, images, labels, batch_size=150):
    """A stand-in for the training split that the harness hands to `fit`."""
    features = model.features(images)
    return SimpleNamespace(
        labels=labels,
        images_at=images.__getitem__,
        image_shape=tuple(images.shape[1:]),
        device=torch.device("cpu"),
        features=features,
        feature_batches=lambda: iter(features.split(batch_size)),
        threat=("Linf", 0.1),
        shared=lambda name, compute: compute(),
        progress=lambda steps, name: steps,
        seen_by=lambda other: as_train(other, images, labels),
    )


def defended(name, network, train=(IMAGES, LABELS)):
    """The network behind the defence `name`, fitted on the images and labels `train`, and the fitted state."""
    defense = registry.DEFENSES.build(name)
    model = as_model(network)
    state = defense.fit(model, as_train(model, *train))
    return defense.wrap(model, state), state


def seen_by_model(name, images):
    """What the input transformation `name` hands to the model for these images."""
    return registry.DEFENSES.build(name).wrap(nn.Identity(), {})(images)
