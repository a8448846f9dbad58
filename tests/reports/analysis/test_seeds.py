"""With several seeds and several values, the verdict stays a valid test."""

import numpy as np
import pytest

from reports.analysis import statistics
from reports.render.terminal import to_terminal
from tests.reports.sample import analysed, result_of


def attacked(defense, seed, robust):
    return result_of(defense, {"clean": np.ones(len(robust), bool), "pgd": robust}, seed=seed)


def test_seeds_that_agree_are_no_more_evidence_than_one():
    images = np.arange(100)
    base_robust = images < 50
    defended_robust = (images > 1) & (images < 57)  # it wins 7 images and loses 2

    def comparisons_under(seeds):
        defended = [attacked("d", seed, defended_robust) for seed in seeds]
        analysed(*(attacked("none", seed, base_robust) for seed in seeds), *defended)
        return [result.comparison.test for result in defended]

    (single,) = comparisons_under([0])
    assert single.p == pytest.approx(statistics.mcnemar(7, 2))
    assert statistics.mcnemar(21, 6) < 0.05  # what pooling three seeds would claim
    for test in comparisons_under([0, 1, 2]):
        assert test.verdict == "no evidence"
        assert test.p == pytest.approx(single.p)
        assert test.overall.interval == pytest.approx(single.overall.interval)


def simulated_verdicts(generator, seed_noise, gain=0.0):
    """The verdicts other than "no evidence" for five values of a defence under three seeds, of which one has a `gain`.

    A defence departs from the images' own ease in its own way, and again under each seed.
    """
    n = 200
    ease = generator.normal(size=n)
    results = []
    for name in ["none", *(f"d@k={k}" for k in range(5))]:
        own_ease = ease + 0.4 * generator.normal(size=n) + (gain if name == "d@k=0" else 0)
        results += [attacked(name, seed, own_ease + seed_noise * generator.normal(size=n) > 0) for seed in range(3)]
    return {result.comparison.verdict for result in analysed(*results)} - {None, "no evidence"}


@pytest.mark.parametrize("seed_noise", [0, 0.2, 1])
def test_with_no_true_effect_at_most_5_percent_of_the_groups_get_a_verdict(seed_noise):
    generator = np.random.default_rng(0)
    groups = 400
    false_alarms = sum(bool(simulated_verdicts(generator, seed_noise)) for _ in range(groups))
    standard_error = (0.05 * 0.95 * groups) ** 0.5
    assert false_alarms <= 0.05 * groups + 2 * standard_error
    gains_found = sum("unverified" in simulated_verdicts(generator, seed_noise, gain=0.8) for _ in range(20))
    assert gains_found >= 18


def test_a_seed_that_is_unfinished_leaves_no_mean_and_no_verdict():
    half = np.arange(100) < 50
    unfinished = result_of("d", {"clean": np.ones(100, bool)}, seed=1)
    unfinished.pending = ["pgd"]
    all_broken = attacked("d", 0, np.zeros(100, bool))
    results = analysed(attacked("none", 0, half), attacked("none", 1, half), all_broken, unfinished)
    assert [result.comparison.verdict for result in results] == [None] * 4
    line_of_defense = to_terminal(results, details=True).splitlines()[5]
    assert line_of_defense.split() == ["d", "100.00", "±", "0.00"]  # only its clean accuracy
