import json
from pathlib import Path

import pytest

from benchmarks.gate import Gate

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
    gate, before = Gate("cpu", baseline), baseline.read_text()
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
