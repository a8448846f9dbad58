"""What the probe makes of other hardware's rounding."""

import pytest
import torch
from torch import nn

from bench.data.split import Split
from bench.evaluation import behaviour_probe, preflight
from bench.machine import devices
from bench.models.defended import DefendedModel
from bench.models.model_and_data import ModelAndData
from bench.models.runtime import Runtime
from defenses.antiadv import AntiAdv
from defenses.none import NoDefense
from tests import models
from tests.plugins import Noise

CPU = torch.device("cpu")


class Rough(nn.Module):
    """Its gradient turns on the last digits of its input, as a deep network's does. `rounding` is its hardware's."""

    def __init__(self, rounding=0.0):
        super().__init__()
        self.linear = models.linear()
        self.rounding = rounding

    def forward(self, images):
        return self.linear(images + 1e-6 * torch.sin(1e6 * (images + self.rounding)))


class Unrepeatable(nn.Sequential):
    """A network whose rounding differs in each call, like that of a GPU kernel that adds in no fixed order."""

    calls = 0

    def forward(self, images):
        self.calls += 1
        return super().forward(images) * (1 + 2e-7 * self.calls)


def defended(network, defense):
    model_and_data = ModelAndData(
        "net", network.requires_grad_(False), "", Split(*models.toy_data(16)), lambda: None, None, CPU
    )
    return DefendedModel(Runtime(CPU, 1), model_and_data, defense, {})


@pytest.mark.parametrize(
    ("defense", "is_unchanged"), [(AntiAdv(), True), (AntiAdv(alpha=0.14), False), (NoDefense(), False)]
)
def test_a_jump_that_rounding_explains_is_no_change_but_a_real_change_is_seen(monkeypatch, defense, is_unchanged):
    stored = behaviour_probe.observe(defended(Rough(), AntiAdv()))
    elsewhere = defended(Rough(3e-7), defense)
    assert not behaviour_probe.shows_no_change(stored, behaviour_probe.observe(elsewhere), elsewhere)
    monkeypatch.setattr(devices, "platform_of", lambda device: "another")
    now = behaviour_probe.observe(elsewhere)
    assert not stored.agrees_with(now)
    assert behaviour_probe.shows_no_change(stored, now, elsewhere) == is_unchanged


def test_rounding_that_varies_between_calls_is_no_randomness():
    traits = preflight.find_traits(defended(Unrepeatable(*models.linear()), NoDefense()))
    assert "randomized" not in traits.flags


def test_the_faintest_noise_is_randomness():
    traits = preflight.find_traits(defended(models.linear(), Noise(sigma=1e-7)))
    assert "randomized" in traits.flags


class OtherDraws(Noise):
    """The same noise defence as if on a GPU, where the same seed gives other numbers."""

    def apply(self, model, images):
        return super().apply(model, images + 0 * torch.rand(()))


@pytest.mark.parametrize(("sigma", "is_unchanged"), [(0.05, True), (0.1, False)])
def test_another_devices_draws_are_no_change_but_other_noise_is(monkeypatch, sigma, is_unchanged):
    stored = behaviour_probe.observe(defended(models.linear(), Noise(sigma=0.05)))
    elsewhere = defended(models.linear(), OtherDraws(sigma=sigma))
    assert not behaviour_probe.shows_no_change(stored, behaviour_probe.observe(elsewhere), elsewhere)
    monkeypatch.setattr(devices, "platform_of", lambda device: "another")
    assert behaviour_probe.shows_no_change(stored, behaviour_probe.observe(elsewhere), elsewhere) == is_unchanged
