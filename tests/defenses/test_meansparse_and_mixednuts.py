from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from bench.models.classifier import Classifier, Head, Passes
from defenses.meansparse import MeanSparse
from defenses.mixednuts import MixedNuts
from tests import helpers, models
from tests.helpers import cli, refusal, run

IMAGES, LABELS = models.toy_data(200)
TRAIN = SimpleNamespace(labels=LABELS, images_at=IMAGES.__getitem__, progress=lambda steps, name: steps)


class Activations(nn.Module):
    """An activation of each kind: a layer in place, a function, and a method whose result is dropped."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 3, 3)
        self.layer = nn.ReLU(inplace=True)
        self.second = nn.Linear(48, 8)
        self.third = nn.Linear(8, 10)

    def forward(self, images):
        logits = self.third(F.silu(self.second(self.layer(self.first(images)).flatten(1))))
        logits.relu_()
        return logits


def test_meansparse_equals_a_plain_loop():
    network = Activations().requires_grad_(False)
    model = Classifier(network, Head(None), Passes())
    defense = MeanSparse(t=0.3)
    defended = defense.wrap(model, defense.fit(model, TRAIN))

    training = sparse = IMAGES
    flatten_and_second = nn.Sequential(nn.Flatten(), network.second)
    for layer, activation in [(network.first, F.relu), (flatten_and_second, F.silu), (network.third, F.relu)]:
        training = layer(training)
        sparse = layer(sparse)
        for channel in range(training.shape[1]):
            mean = training[:, channel].mean()
            is_near = (sparse[:, channel] - mean).abs() < 0.3 * training[:, channel].std(correction=0)
            sparse[:, channel][is_near] = mean
        training = activation(training)
        sparse = activation(sparse)
    assert (torch.isclose(defended(IMAGES), sparse, atol=1e-5).all(1)).float().mean() > 0.98  # rounding at the edge
    assert not torch.allclose(sparse, model(IMAGES), atol=1e-5)


def test_meansparse_refuses_a_model_without_activations(toy):
    assert "no activation" in refusal("run", *toy, "--defenses", "meansparse", "--no-tracking")


def test_mixednuts_equals_its_formula():
    robust, accurate = models.linear(), models.fragile()
    model = Classifier(robust, Head(None), Passes(), load_source=lambda name: accurate)
    state = {name: torch.tensor(value) for name, value in {"s": 5, "p": 4, "c": -1.1, "a": 0.9}.items()}
    found = MixedNuts("other").wrap(model, state)(IMAGES).softmax(1)
    for image, probabilities in zip(IMAGES, found, strict=True):
        logits = robust(image[None])[0]
        g = F.gelu((logits - logits.mean()) / logits.std(correction=0) - 1.1)
        expected = 0.9 * (5 * g.sign() * g.abs() ** 4).softmax(0)
        expected[accurate(image[None]).argmax()] += 0.1
        assert torch.allclose(probabilities, expected, atol=1e-4)


SECOND = """
from tests import models

def model():
    return models.{}()
"""


@pytest.mark.slow
def test_mixednuts_follows_its_second_model_into_the_cache_key_and_a_bundle(toy, no_plots, no_forecast):
    flags = [*toy, "--n", 40, "--attacks", "fast", "--no-audit", "--no-timing"]
    assert "mixednuts@source=MODEL" in refusal("run", *flags, "--defenses", "mixednuts", "--no-tracking")
    ids = []
    for name in ("linear", "fragile"):
        Path("second.py").write_text(SECOND.format(name))
        run(*flags, "--defenses", "mixednuts@source=second.py:model")
        _, mixed = helpers.records()
        ids.append(mixed["id"])
        assert 0.5 <= mixed["params"]["a"] <= 1
    assert ids[0] != ids[1]

    assert cli("export", "bundle.zip").status == 0
    helpers.unzip("bundle.zip", "review")
    Path("second.py").unlink()
    assert "mixednuts" in cli("verify", "--out", "review").err
    assert cli("verify", "--out", "review", "--trust-code").status == 0
