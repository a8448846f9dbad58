import pytest
import torch
from torch import nn

from bench.models import trials, tuning
from bench.models.classifier import Mode
from tests import models
from tests.helpers import cli, verdicts


@pytest.mark.parametrize("is_faster", [True, False])
def test_a_gpu_keeps_channels_last_only_if_it_measures_faster(gpu, monkeypatch, is_faster):
    monkeypatch.setattr(trials, "seconds_per_step", lambda form, _: 1 if form.mode.channels_last == is_faster else 2)
    tuned = tuning.Tuned(models.convolutional().eval().cuda(), Mode(channels_last=True))
    fastest = trials.fastest(tuned, torch.rand(4, 1, 6, 6).cuda(), may_compile=False, label="net")
    assert fastest.mode.channels_last == is_faster


@pytest.mark.slow
def test_a_compiled_search_runs_to_the_end_with_the_same_verdicts(toy, monkeypatch):
    measure = trials.seconds_per_step

    def favouring_compiled(form, images):
        """So small a network gains nothing, and would be left as it is."""
        return measure(form, images) * (1 if form.mode.compile else 1e6)

    monkeypatch.setattr(trials, "seconds_per_step", favouring_compiled)
    flags = ["run", *toy, "--n", 30, "--attacks", "fast,apgd-ce", "--defenses", "rfi", "--no-audit", "--no-tracking"]
    result = cli(*flags, "--compile", "--workers", 1)
    assert result.status == 0, result
    assert "--compile is used" in result.err
    cli(*flags, "--out", "plain", "--workers", 1)
    for attack in ("fast", "apgd-ce"):
        assert (verdicts(attack) == verdicts(attack, out="plain")).all()


class Branching(nn.Module):
    """One BatchNorm can be folded. The other's input has a second use, and `view` rules out channels-last."""

    def __init__(self):
        super().__init__()
        self.a = nn.Conv2d(3, 4, 3)
        self.a_norm = nn.BatchNorm2d(4)
        self.b = nn.Conv2d(4, 4, 1)
        self.b_norm = nn.BatchNorm2d(4)
        self.relu = nn.ReLU()

    def forward(self, x):
        x = self.b(self.a_norm(self.a(x)))
        x = self.b_norm(x) + x
        return (self.relu(x) + x).view(len(x), -1)


def test_tuning_keeps_only_the_changes_that_alter_nothing():
    network = Branching()
    images = torch.rand(8, 3, 6, 6)
    network(images)  # in train mode, so that BatchNorm has statistics to fold
    tuned, mode = tuning.tune(network.eval().requires_grad_(False), images)
    assert type(tuned.a_norm) is nn.Identity
    assert type(tuned.b_norm) is nn.BatchNorm2d
    assert type(network.a_norm) is nn.BatchNorm2d
    assert not tuned.relu.inplace
    assert not mode.channels_last
    torch.testing.assert_close(tuned(images), network(images))


def test_a_plain_network_gets_every_change():
    tuned, mode = tuning.tune(models.convolutional().eval().requires_grad_(False), torch.rand(8, 1, 6, 6))
    _, batch_norm, relu, *_ = tuned
    assert type(batch_norm) is nn.Identity
    assert relu.inplace
    assert mode.channels_last
