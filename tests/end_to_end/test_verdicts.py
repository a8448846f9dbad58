"""Defences that only hide their gradients must never be credited, and one that helps must be."""

import pytest

from tests import models
from tests.helpers import MODELS, PLUGINS, cli, robust, run, verdicts
from tests.plugins import HiddenShift


@pytest.mark.parametrize(
    ("defense", "flag", "adaptive"),
    [
        ("logit-scale", "saturated-loss", "transfer"),
        (f"{PLUGINS}:Detach", "no-gradients", "bpda"),
        (f"{PLUGINS}:ThroughNumpy", "no-gradients", "bpda"),
        (f"{PLUGINS}:Rounding", "no-gradients", "bpda"),
        (f"{PLUGINS}:NanGradients", "non-finite-gradients", "bpda"),
        (f"{PLUGINS}:Noise", "randomized", "eot"),
        (f"{PLUGINS}:Softmax", "probabilities", "transfer"),
    ],
    ids=lambda value: value.rpartition(":")[2],
)
def test_masking_is_flagged_and_never_better_even_under_one_weak_attack(toy, short_search, defense, flag, adaptive):
    base, row = run(*toy, "--n", 200, "--attacks", "apgd-ce", "--defenses", defense).values()
    assert flag in row["flags"]
    assert base["correct"]["worst"] == robust().sum()
    assert abs(row["correct"][adaptive] - robust().sum()) <= 1
    assert row["verdict"] == "no evidence"
    assert cli("verify").status == 0


def test_flags_name_the_attack_that_beat_the_gradients(toy):
    row = run(*toy, "--n", 40, "--defenses", f"{PLUGINS}:Detach")["Detach"]
    assert row["flags"] == ["transfer-beats-direct", "square-beats-gradients", "no-gradients"]


def test_fast_escalates_when_gradients_are_missing(toy, short_search):
    base, row = run(*toy, "--n", 200, "--attacks", "fast", "--defenses", f"{PLUGINS}:Detach").values()
    assert list(row["stages"]["fast"]) == ["bpda", "best-piece", "fast", "square"]
    assert "fast" not in base["stages"]
    assert row["correct"]["fast"] == robust().sum()


def test_a_supplied_surrogate_finds_what_the_base_models_gradients_miss(toy):
    defenses = f"{PLUGINS}:HiddenShift,{PLUGINS}:HiddenShiftWithSurrogate"
    rows = run(*toy, "--n", 200, "--attacks", "transfer", "--defenses", defenses)
    equivalent = models.linear()
    _, layer = equivalent
    layer.weight.data += HiddenShift.WEIGHT
    layer.bias.data -= 0.5 * HiddenShift.WEIGHT.sum(1)
    assert (verdicts("bpda", "Surrogate") == robust(equivalent)).all()
    assert rows["HiddenShift"]["correct"]["bpda"] > robust(equivalent).sum()


@pytest.mark.parametrize(("model", "flag"), [("softmax", "probabilities"), ("scaled", "saturated-loss")])
def test_a_base_model_that_masks_is_flagged_and_its_worst_case_is_right(toy, short_search, model, flag):
    row = run(*toy, "--models", f"{MODELS}:{model}", "--n", 200, "--attacks", "apgd-ce")["none"]
    assert flag in row["flags"]
    assert row["correct"]["worst"] == robust().sum()


def test_a_defence_that_truly_helps_is_better_by_exactly_its_known_gain(toy):
    flags = ["--models", f"{MODELS}:fragile", "--n", 200, "--attacks", "apgd-ce,transfer,fast"]
    row = run(*toy, *flags, "--defenses", f"{PLUGINS}:Blinkers")["Blinkers"]
    gain = int(robust().sum() - robust(models.fragile()).sum())
    assert row["verdict"] == "better"
    assert row["flags"] == []
    assert row["comparison"]["won"] == gain
    assert row["comparison"]["lost"] == 0
    low, high = row["comparison"]["interval"]
    assert low > 0
    assert low < gain / 200
    assert high > gain / 200
