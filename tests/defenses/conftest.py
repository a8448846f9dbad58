import pytest

from bench.data.sources import digits
from bench.models.classifier import Classifier, Passes, find_head
from bench.models.loaders import demo
from tests.defenses.building import as_train


@pytest.fixture(scope="module")
def model():
    """The demo's classifier of digits."""
    network = demo.model().requires_grad_(False)
    return Classifier(network, find_head(network, digits("test").images()[:32]), Passes())


@pytest.fixture(scope="module")
def train(model):
    """The digits that the demo's classifier was trained on."""
    split = digits("train")
    return as_train(model, split.images(), split.labels)
