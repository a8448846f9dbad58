"""Defences that only hide their gradients must never be credited, and one that helps must be."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from attacks.base import Threat
from attacks.target import Target
from bench.models.judge import Judge
from reports.analysis import statistics, summary
from reports.rows import Row
from tests import helpers, models
from tests.helpers import MODELS, PLUGINS, cli, run, verdicts
from tests.plugins import HiddenShift

IMAGES, LABELS = (part[:200] for part in models.toy_data(1200))


def robust(model=None):
    return helpers.provably_robust((model or models.linear())[1], IMAGES, LABELS, "Linf", 0.03)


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
def test_masking_is_flagged_and_never_better_even_under_one_weak_attack(toy, defense, flag, adaptive):
    base, row = run(*toy, "--n", 200, "--attacks", "apgd-ce", "--defenses", defense).values()
    assert flag in row["flags"]
    assert base["correct"]["worst"] == robust().sum()
    assert abs(row["correct"][adaptive] - robust().sum()) <= 1
    assert row["verdict"] == "no evidence"
    assert cli("verify").status == 0


@pytest.mark.slow
def test_flags_name_the_attack_that_beat_the_gradients(toy):
    row = run(*toy, "--n", 40, "--defenses", f"{PLUGINS}:Detach")["Detach"]
    assert row["flags"] == ["transfer-beats-direct", "square-beats-gradients", "no-gradients"]


def test_fast_escalates_when_gradients_are_missing(toy):
    base, row = run(*toy, "--n", 200, "--attacks", "fast", "--defenses", f"{PLUGINS}:Detach").values()
    assert list(row["stages"]["fast"]) == ["bpda", "fast", "square"]
    assert "fast" not in base["stages"]
    assert row["correct"]["fast"] == robust().sum()


def test_a_supplied_surrogate_finds_what_the_base_models_gradients_miss(toy):
    defenses = f"{PLUGINS}:HiddenShift,{PLUGINS}:HiddenShiftWithSurrogate"
    rows = run(*toy, "--n", 200, "--attacks", "transfer", "--defenses", defenses)
    equivalent = models.linear()
    equivalent[1].weight.data += HiddenShift.WEIGHT
    equivalent[1].bias.data -= 0.5 * HiddenShift.WEIGHT.sum(1)
    assert (verdicts("bpda", "Surrogate") == robust(equivalent)).all()
    assert rows["HiddenShift"]["correct"]["bpda"] > robust(equivalent).sum()


@pytest.mark.parametrize(("model", "flag"), [("softmax", "probabilities"), ("scaled", "saturated-loss")])
def test_a_base_model_that_masks_is_flagged_and_its_worst_case_is_right(toy, model, flag):
    row = run(*toy, "--models", f"{MODELS}:{model}", "--n", 200, "--attacks", "apgd-ce")["none"]
    assert flag in row["flags"]
    assert row["correct"]["worst"] == robust().sum()


def test_a_defence_that_truly_helps_is_better_by_exactly_its_known_gain(toy):
    flags = ["--models", f"{MODELS}:fragile", "--n", 200, "--attacks", "apgd-ce,transfer,fast"]
    row = run(*toy, *flags, "--defenses", f"{PLUGINS}:Blinkers")["Blinkers"]
    gain = int(robust().sum() - robust(models.fragile()).sum())
    assert (row["verdict"], row["flags"]) == ("better", [])
    assert (row["comparison"]["won"], row["comparison"]["lost"]) == (gain, 0)
    assert 0 < row["comparison"]["interval"][0] < gain / 200 < row["comparison"]["interval"][1]


def test_nan_logits_are_never_correct_and_batch_dependence_is_flagged(toy):
    rows = run(*toy, "--n", 60, "--attacks", "pgd", "--defenses", f"{PLUGINS}:NanLogits,{PLUGINS}:BatchMean")
    assert 0 in LABELS[:60]
    assert set(rows["NanLogits"]["correct"].values()) == {0}
    assert rows["NanLogits"]["verdict"] == "worse"
    assert "non-finite-logits" in rows["NanLogits"]["flags"]
    assert "batch-dependent" in rows["BatchMean"]["flags"]


def test_a_model_for_normalised_input_is_named_before_any_attack(toy):
    flags = ["--models", f"{MODELS}:expects_normalised", "--n", 100, "--attacks", "pgd", "--no-tracking"]
    before_attacks, _, _ = cli("run", *toy, *flags).err.partition("expect about")
    assert "expects-normalised-input" in before_attacks
    assert "near-chance" in before_attacks


def test_the_judge_counts_only_candidates_inside_the_ball_and_the_box():
    judge = Judge(Target([lambda images: torch.cat([torch.full_like(images, 0.6), (images - 0.5).abs() + 0.55], 1)], 9))
    images, labels = torch.tensor([[0.5], [0.5], [0.5], [0.5]]), torch.zeros(4, dtype=torch.long)
    candidates = torch.tensor([[0.6], [0.6001], [torch.nan], [1.1]])
    for norm in ("Linf", "L2"):
        verdicts = judge.assess(candidates, images, labels, Threat(norm, 0.1))
        assert (verdicts.predictions.tolist(), verdicts.rejected) == ([1, 0, 0, 0], 3)
    assert judge.assess(candidates, images, labels, Threat("Linf", 0.9)).predictions.tolist() == [1, 1, 0, 0]


def test_eot_averages_its_gradients_and_the_judge_takes_several_draws(toy):
    flags = ["--n", 50, "--attacks", "eot@draws=1,eot@draws=3", "--defenses", f"{PLUGINS}:HonestNoise@sigma=0"]
    passes = run(*toy, *flags)["HonestNoise@sigma=0"]["passes"]
    assert passes["clean"]["forward"] == 9 * 50
    # With no noise the search is the same, so only the draws tell the three apart. The hints cost each the same.
    one, three, default = (passes[name]["backward"] for name in ("eot@draws=1", "eot@draws=3", "eot"))
    assert (default - one) / (three - one) == pytest.approx(7 / 2, rel=0.2)


def test_gradients_are_averaged_over_the_draws():
    slopes = iter([1.0, 2.0, 6.0])
    model = Target([lambda images: next(slopes) * images], 10, draws=3)
    assert model.gradient(torch.ones(1, 1), lambda logits: logits[:, 0])[2].item() == 3


def test_a_random_model_needs_a_majority_of_draws():
    draws = iter(torch.eye(3)[torch.tensor([[0, 0, 1], [0, 1, 2], [1, 2, 2]])])
    judge = Judge(Target([lambda images: next(draws)], 10), draws=3)
    assert judge.predict(torch.zeros(3, 1), torch.zeros(3, dtype=torch.long)).tolist() == [0, 1, 2]


def row_of(defense, **correct):
    predictions = {name: (~np.asarray(mask)).astype(int) for name, mask in correct.items()}
    n = len(predictions["clean"])
    labels = np.zeros(n, int)
    return Row(defense, "data", "model", defense, "Linf", "0.1", 0.1, n, 10, labels=labels, predictions=predictions)


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=30))
def test_the_worst_case_is_never_above_another_column(outcomes):
    (record,) = summary.summarise([row_of("none", **dict(zip(["clean", *"abc"], np.array(outcomes).T, strict=True)))])
    assert record["correct"]["worst"] == sum(map(all, outcomes)) <= min(record["correct"].values())


def test_no_worst_case_is_given_while_an_attack_is_missing():
    row = row_of("none", clean=[True], pgd=[True])
    row.pending = ["autoattack"]
    assert "worst" not in summary.summarise([row])[0]["correct"]


def test_with_no_true_difference_at_most_one_table_in_twenty_has_a_verdict():
    generator, false_tables, everyone = np.random.default_rng(0), 0, np.ones(400, bool)
    for _ in range(1000):
        ease = generator.beta(0.3, 0.3, 400)
        rows = [row_of(name, clean=everyone, pgd=generator.random(400) < ease) for name in ("none", *"abcd")]
        false_tables += any(record["verdict"] in ("better", "worse") for record in summary.summarise(rows))
    assert 0 < false_tables <= 50


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 300))
def test_statistics_agree_with_scipy(won, lost, same):
    n = won + lost + same
    assert statistics.wilson(won, n) == pytest.approx(tuple(stats.binomtest(won, n).proportion_ci(method="wilson")))
    assert statistics.mcnemar(won, lost) == pytest.approx(stats.binomtest(won, won + lost).pvalue if won + lost else 1)
    low, high = statistics.paired_interval(won, lost, n)
    assert -1 <= low < (won - lost) / n < high <= 1
    assert statistics.paired_interval(lost, won, n) == pytest.approx((-high, -low))


def test_the_paired_interval_covers_the_true_change():
    draws = np.random.default_rng(0).multinomial(300, [0.05, 0.02, 0.93], 2000)
    intervals = np.array([statistics.paired_interval(won, lost, 300) for won, lost, _ in draws])
    assert 0.935 < ((intervals[:, 0] <= 0.03) & (intervals[:, 1] >= 0.03)).mean() < 0.97
    assert statistics.paired_interval(5, 0, 5)[1] == 1


def test_holm():
    assert statistics.holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
