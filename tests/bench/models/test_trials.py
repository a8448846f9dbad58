"""The choice of bf16. Any CPU can compute in it, so the tests say that this one does so quickly."""

import pytest
import torch
from torch import nn

from attacks.target import Target
from bench.models import trials
from bench.models.classifier import Classifier, Head, Mode, Passes
from tests import helpers, models
from tests.helpers import IMAGES, LABELS, cli, robust, run, verdicts


@pytest.fixture
def native(monkeypatch):
    monkeypatch.setattr(trials, "has_native_bf16", lambda _: True)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(trials, "FEWEST_PRODUCTS", 0)


def in_bf16(width, images=IMAGES[:4]):
    network = nn.Sequential(nn.Conv2d(1, width, 1), nn.Conv2d(width, width, 1), nn.Flatten(), nn.Linear(36 * width, 2))
    return trials.in_bf16_if_faster((network.to(images.device), Mode()), Head("3"), images)


@pytest.mark.usefixtures("native")
def test_a_cpu_chooses_by_its_instructions_and_the_networks_size_and_never_by_a_clock(monkeypatch):
    monkeypatch.delattr(trials, "seconds_per_step")
    network, mode = in_bf16(256)
    assert mode.bf16
    assert network[1].weight.dtype == torch.bfloat16
    assert network[3].weight.dtype == torch.float32
    assert in_bf16(8) is None
    monkeypatch.setattr(trials, "has_native_bf16", lambda _: False)
    assert in_bf16(256) is None


@pytest.mark.parametrize(("seconds", "chosen"), [(0.5, True), (0.95, False)])
@pytest.mark.usefixtures("gpu", "any_size")
def test_a_gpu_chooses_it_if_it_measures_clearly_faster(monkeypatch, seconds, chosen):
    monkeypatch.setattr(trials, "seconds_per_step", lambda form, _: seconds if form[1].bf16 else 1)
    assert (in_bf16(8, IMAGES[:4].cuda()) is not None) == chosen


def raising_in_bf16(base):
    return lambda images: base(images) if not base._mode.bf16 else 1 / 0


@pytest.mark.parametrize(
    ("offset", "defense", "agrees"),
    [
        (0, lambda base: base, True),
        (1000, lambda base: base, False),
        (0, lambda base: lambda images: base(images) + 1e-3 * torch.sin(1e4 * base(images)), False),
        (0, raising_in_bf16, False),
    ],
    ids=["plain", "logits with a large offset", "gradients that hang on rounding", "code that can't run in it"],
)
def test_it_is_used_only_where_logits_and_gradients_agree(offset, defense, agrees):
    network = models.linear().requires_grad_(False)
    network[1].bias += offset

    def make(form):
        return Target([defense(Classifier(form[0], Head(None), Passes(), form[1]))], 8)

    assert trials.agrees(make, (network, Mode(bf16=True)), (network, Mode()), IMAGES[:8], LABELS[:8]) == agrees


@pytest.mark.usefixtures("native", "any_size", "no_plots")
def test_only_our_search_explores_in_it_and_its_verdicts_are_float32s(toy, monkeypatch):
    modes = []
    one_pass = Classifier._pass
    monkeypatch.setattr(Classifier, "_pass", lambda self, *given: modes.append(self._mode) or one_pass(self, *given))
    monkeypatch.setattr(trials, "agrees", lambda *_: True)  # so that its own passes don't count here

    def uses_bf16(*flags):
        modes.clear()
        run(*toy, "--n", 100, "--no-audit", "--workers", 1, *flags)
        return any(mode.bf16 for mode in modes)

    assert not uses_bf16("--attacks", "apgd-ce")
    assert not uses_bf16("--attacks", "fast", "--precision", "float32", "--n", 10)
    for attack in ("fast", "transfer"):
        assert uses_bf16("--attacks", attack)
        assert (verdicts(attack) == robust()[:100]).all()
    assert helpers.records()[0]["flags"] == []
    assert cli("verify").status == 0


@pytest.mark.slow
@pytest.mark.usefixtures("native")
def test_on_a_real_model_it_leaves_no_more_than_autoattack_and_repeats_exactly(shared):
    flags = ["--models", f"{shared}/models/nets.py:cnn10", "--data", shared / "data/cifar10", "--attacks", "fast"]
    result = cli("run", *flags, "--n", 200, "--no-tracking", "--workers", 1)
    assert "explore in bf16" in result.err
    (first,) = helpers.records()
    second = run(*flags, "--n", 200, out="again")["none"]
    assert first["correct"]["fast"] <= 54
    assert first["correct"] == second["correct"]
    assert first["passes"] == second["passes"]
    assert first["passes"] != run(*flags, "--n", 200, "--precision", "float32", out="exact")["none"]["passes"]
