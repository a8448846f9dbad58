import json
from pathlib import Path

import pytest

from benchmarks.baseline import IS_REGRESSION, Baseline

COUNTS = {
    "correct": 240,
    "robust": 70,
    "extra_robust": 0,
    "passes_per_prediction": 5,
    "passes": 1000,
    "pass_ratio": 0.01,
    "calls": 100,
    "waits": 200,
    "waits_per_call": 1,
    "wait_ratio": 0.3,
}
WORSE_COUNTS = {
    "correct": 230,
    "robust": 73,
    "extra_robust": 2,
    "passes_per_prediction": 6,
    "passes": 2000,
    "pass_ratio": 0.02,
    "calls": 200,
    "waits": 400,
    "waits_per_call": 2,
    "wait_ratio": 0.5,
}


@pytest.fixture
def baseline_file():
    file = Path("baseline.json")
    file.write_text(json.dumps({"reference_commit": "abc", "counts": {"attack": COUNTS}}))
    return file


def test_unchanged_counts_pass(baseline_file):
    assert Baseline(baseline_file).regressions("attack", COUNTS) == []


@pytest.mark.parametrize("kind", IS_REGRESSION)
def test_each_kind_of_worse_count_is_a_regression_even_while_updating(baseline_file, kind):
    counts = COUNTS | {kind: WORSE_COUNTS[kind]}
    (regression,) = Baseline(baseline_file).regressions("attack", counts, allow_new=True)
    assert regression.startswith(f"attack: {kind} is ")


def test_a_run_that_failed_leaves_the_baseline_as_it_was(baseline_file):
    before = baseline_file.read_text()
    baseline = Baseline(baseline_file)
    baseline.regressions("attack", WORSE_COUNTS, allow_new=True)
    baseline.save_if_passed(exit_status=1)
    assert baseline_file.read_text() == before


def test_a_renamed_benchmark_fails_until_it_is_recorded(baseline_file):
    baseline = Baseline(baseline_file)
    assert baseline.regressions("renamed", COUNTS) == ["renamed has no baseline; add it with --update-baseline"]
    baseline.save_if_passed(exit_status=0)
    assert Baseline(baseline_file).regressions("renamed", COUNTS) == []


def test_updating_keeps_the_reference_commit_and_the_benchmarks_that_did_not_run(baseline_file):
    baseline = Baseline(baseline_file)
    baseline.regressions("new", COUNTS, allow_new=True)
    baseline.save_if_passed(exit_status=0)
    updated = Baseline(baseline_file)
    assert updated.reference_commit == "abc"
    assert updated.counts.keys() == {"attack", "new"}


def test_the_committed_baseline_holds_only_counts():
    kinds = {kind for counts in Baseline().counts.values() for kind in counts}
    assert kinds == IS_REGRESSION.keys()


@pytest.mark.parametrize(
    ("defense", "forward", "backward"),
    [
        ("none", 1, 0),
        ("rfi", 1, 0),
        ("rfi-classwise", 1, 0),
        ("sodef", 1, 0),
        ("antiadv", 3, 2),
        ("tte", 10, 0),
        ("hedge", 21, 20),
    ],
)
def test_the_committed_baseline_allows_a_defence_only_the_passes_that_its_method_needs(defense, forward, backward):
    assert Baseline().counts[f"test_defense[{defense}]"]["passes_per_prediction"] == forward + backward
