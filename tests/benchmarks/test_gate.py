import json
from pathlib import Path

import pytest

from benchmarks.gate import WORSE, Gate
from benchmarks.timing import PASSES

FIGURES = {"correct": 240, "extra_robust": 0, "passes": 5, "pass_ratio": 0.01, "time_ratio": 0.5}
FIGURES |= {"calls": 100, "waits_per_call": 1, "wait_ratio": 0.3}


@pytest.fixture
def baseline():
    path = Path("baseline.json")
    path.write_text(json.dumps({"cpu": {"attack": FIGURES}}))
    return path


@pytest.mark.parametrize(
    "worse",
    [
        {"correct": 220},
        {"extra_robust": 2},
        {"passes": 6},
        {"pass_ratio": 0.02},
        {"time_ratio": 1},
        {"calls": 200},
        {"waits_per_call": 2},
        {"wait_ratio": 0.5},
    ],
)
def test_each_kind_of_regression_fails_the_gate_and_cannot_become_the_baseline(baseline, worse):
    gate = Gate("cpu", baseline)
    before = baseline.read_text()
    assert gate.regressions("attack", FIGURES) == []
    assert len(gate.regressions("attack", FIGURES | worse, allow_new=True)) == 1
    assert len(Gate("cuda", baseline).regressions("attack", FIGURES | worse)) == ("time_ratio" not in worse)
    gate.save_if_passed(1)
    assert baseline.read_text() == before


def test_a_renamed_benchmark_fails_until_it_is_recorded(baseline):
    gate = Gate("cpu", baseline)
    assert gate.regressions("renamed", FIGURES)
    gate.save_if_passed(0)
    assert Gate("cpu", baseline).regressions("renamed", FIGURES) == []


COUNTS = {kind: value for kind, value in FIGURES.items() if kind != "time_ratio"}


@pytest.mark.parametrize(
    ("ratios", "passes"),
    [([0.7], True), ([0.8, 0.5], True), ([2, 2, 2, 0.7], True), ([1, 0.9, 1.1, 1], False)],
)
def test_a_time_ratio_fails_only_if_it_stays_over_its_bound(baseline, ratios, passes):
    gate = Gate("cpu", baseline)
    left = list(ratios)
    assert (gate.regressions("attack", COUNTS, measure_time_ratio=lambda: left.pop(0)) == []) == passes
    assert left == []
    assert gate.measured["attack"]["time_ratio"] == min(ratios)
    assert any(line.startswith("Measured again") for line in gate.summary()) == (len(ratios) > 1)


def test_the_summary_names_what_was_measured_again(baseline):
    gate = Gate("cpu", baseline)
    assert gate.regressions("attack", FIGURES | {"time_ratio": 0.8}, measure_time_ratio=lambda: 0.52) == []
    *_, last = gate.summary()
    assert last == "Measured again: attack, whose time_ratio was 0.8, 0.52, against a baseline of 0.5"


def test_measuring_again_excuses_no_count(baseline):
    figures = FIGURES | {"time_ratio": 1, "passes": 6}
    (regression,) = Gate("cpu", baseline).regressions("attack", figures, measure_time_ratio=lambda: 0.5)
    assert "passes is 6" in regression


def test_a_time_ratio_with_no_bound_on_this_device_is_measured_once(baseline):
    assert Gate("cuda", baseline).regressions("attack", COUNTS, measure_time_ratio=[9].pop) == []


@pytest.mark.parametrize("defense", PASSES)
def test_the_committed_bounds_leave_no_room_for_a_defence_that_takes_twice_its_bare_arithmetic(defense):
    then = Gate("cpu").stored["cpu"][f"test_inference[{defense}]"]
    assert WORSE["time_ratio"](1.8, then["time_ratio"])
    assert then["passes"] == PASSES[defense][0] + 2 * PASSES[defense][1]
