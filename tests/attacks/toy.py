"""Images and models that the tests of the attacks share."""

from functools import partial

from torch import nn

from attacks.base import Context, Threat
from attacks.target import Target
from attacks.watched import Watched
from bench.data.sources import digits
from bench.machine import devices
from bench.models.classifier import Classifier, Head, Passes
from bench.models.loaders import demo
from tests import models
from tests.helpers import IMAGES


def attack_digits(attack, scale=1.0, replicas=1, n=99):
    """Runs an attack on the demo model, with its logits scaled. Returns the candidates, the images and the labels."""
    model = demo.model().requires_grad_(False)
    images = digits("test").images()[:n]
    labels = digits("test").labels[:n]
    with devices.seeded(0):
        target = Target([lambda images: scale * model(images)] * replicas, 16)
        return attack.run(target, images, labels, Context(Threat("Linf", 0.2), 0, 10)), images, labels


def watching(transform, images, randomized=False):
    """A `Watched` defence that applies `transform` to its input, with no gradient, before a model that flattens it."""
    base = Classifier(nn.Flatten(), Head(None), Passes())

    def defended(images):
        return base(transform(images.detach()))[: len(images)]

    return Watched(defended, base, None, base.passes.recording, devices.seeded, images[0], randomized)


def behind(defense, randomized=False, surrogate=None):
    """A target and a context for `defense(base, images)`, around the linear model."""
    base = Classifier(models.linear().requires_grad_(False), Head("1"), Passes())
    defended = partial(defense, base)
    recording = base.passes.recording
    watched = Watched(defended, base, base.features, recording, devices.seeded, IMAGES[0], randomized, surrogate)
    return Target([defended], 100), Context(Threat("Linf", 0.03), 0, 10, watched=watched)


def plain(base, images):
    """No defence, for `behind`."""
    return base(images)
