from types import SimpleNamespace

import pytest

from bench.data.sources import digits
from bench.models.classifier import Classifier, Passes, find_head
from bench.models.loaders import demo


@pytest.fixture(scope="module")
def model():
    network = demo.model().requires_grad_(False)
    return Classifier(network, find_head(network, digits("test").images()[:32]), Passes())


@pytest.fixture(scope="module")
def train(model):
    features = model.features(digits("train").images())
    return SimpleNamespace(
        features=features, labels=digits("train").labels, threat=("Linf", 0.1), shared=lambda name, compute: compute()
    )
