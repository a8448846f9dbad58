"""With several seeds and several values, the verdict stays a valid test."""

import numpy as np
import pytest

from reports.analysis import statistics, summary
from reports.render import formats
from reports.rows import Row


def row(defense, seed, kept):
    predictions = {"clean": np.zeros(len(kept), int), "pgd": (~kept).astype(int)}
    place = f"{defense}/{seed}", "data", "model", defense, "Linf", "0.1", 0.1, len(kept), 10
    return Row(*place, seed=seed, labels=np.zeros(len(kept), int), predictions=predictions)


def test_seeds_that_agree_are_no_more_evidence_than_one():
    base = np.arange(100) < 50
    defended = (np.arange(100) < 57) & (np.arange(100) > 1)
    one, three = (
        summary.summarise([row(name, seed, kept) for name, kept in (("none", base), ("d", defended)) for seed in seeds])
        for seeds in ([0], [0, 1, 2])
    )
    assert one[1]["comparison"]["p"] == pytest.approx(statistics.mcnemar(7, 2))
    assert statistics.mcnemar(21, 6) < 0.05  # what pooling would claim
    for record in three[3:]:
        assert record["verdict"] == "no evidence"
        assert record["comparison"]["p"] == pytest.approx(statistics.mcnemar(7, 2))
        assert record["joint"]["interval"] == pytest.approx(one[1]["comparison"]["interval"])


def simulated_group(generator, seed_noise, gain=0.0):
    """Five values under three seeds. A row departs from the images' own ease in its own way, and again by seed."""
    ease = generator.normal(size=200)
    rows = []
    for name in ["none", *(f"d@k={k}" for k in range(5))]:
        own = ease + 0.4 * generator.normal(size=200) + (gain if name == "d@k=0" else 0)
        rows += [row(name, seed, own + seed_noise * generator.normal(size=200) > 0) for seed in range(3)]
    return {record["verdict"] for record in summary.summarise(rows)} - {None, "no evidence"}


@pytest.mark.parametrize("seed_noise", [0, 0.2, 1])
def test_with_no_true_effect_at_most_5_percent_of_the_groups_get_a_verdict(seed_noise):
    generator = np.random.default_rng(0)
    groups = 400
    false = sum(bool(simulated_group(generator, seed_noise)) for _ in range(groups))
    assert false <= 0.05 * groups + 2 * (0.05 * 0.95 * groups) ** 0.5
    assert sum("unverified" in simulated_group(generator, seed_noise, gain=0.8) for _ in range(20)) >= 18


def test_a_seed_that_is_unfinished_leaves_no_mean_and_no_verdict():
    kept = np.arange(100) < 50
    rows = [row("none", 0, kept), row("none", 1, kept), row("d", 0, ~kept & kept), row("d", 1, kept)]
    del rows[3].predictions["pgd"]
    rows[3].pending = ["pgd"]
    assert [record["verdict"] for record in summary.summarise(rows)] == [None] * 4
    assert formats.terminal(rows).splitlines()[5].split() == ["d", "100.00", "±", "0.00"]
