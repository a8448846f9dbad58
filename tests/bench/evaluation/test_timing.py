"""The wall-clock column. No test here depends on how fast the machine is."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from bench.evaluation.timing import stopwatch
from bench.machine import contention
from tests import helpers
from tests.helpers import cli, run

pytestmark = pytest.mark.usefixtures("no_forecast")
# Read before the fixture in conftest.py relaxes them.
REAL_MAX_WAITING = stopwatch.MAX_WAITING
REAL_MAX_SPREAD = stopwatch.MAX_SPREAD
REAL_MIN_CORE_SHARE = contention.MIN_CORE_SHARE
REAL_SPIN_SECONDS = contention.SPIN_SECONDS
FLAGS = ["--n", 10, "--attacks", "none", "--defenses"]


class Machine:
    """A clock on which a pass through the base network takes `pace` microseconds an image."""

    def __init__(self, monkeypatch):
        self.pace = 1.0
        self.busy = False
        self.calls = 0
        monkeypatch.setattr(stopwatch, "_seconds_of_call", self.clock)
        monkeypatch.setattr(stopwatch, "measure_latency", partial(stopwatch.measure_latency, pause_seconds=0))
        monkeypatch.setattr(contention, "is_busy", lambda: self.busy)

    def clock(self, model, images):
        passes = next(part.passes for part in model.modules() if hasattr(part, "passes"))
        before = passes.forward
        self.calls += 1
        model(images)
        return 1e-6 * self.pace * (passes.forward - before)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def costs(rows):
    """For each defence: its microseconds an image, its overhead and its flags."""
    return {
        name: (round(1000 * row["latency_ms"], 6), round(row["overhead"], 6), row["flags"])
        for name, row in rows.items()
    }


def test_overhead_is_the_ratio_to_the_base_model_timed_beside_it(monkeypatch):
    base = torch.nn.Identity()
    slow = torch.nn.ReLU()
    calls = []

    def clock(model, images):
        calls.append(model)
        return len(images) * (1e-6 if model is base else 3e-6)

    monkeypatch.setattr(stopwatch, "_seconds_of_call", clock)
    images = torch.rand(4, 1024)
    plain = stopwatch.measure_latency(base, base, images, 64, "test")
    defended = stopwatch.measure_latency(base, slow, images, 64, "test")
    assert plain.batched.overhead == 1
    assert defended.batched.overhead == pytest.approx(3)
    assert defended.single.batch == 1
    assert defended.batched.batch == 64
    assert defended.batched.median_ms == pytest.approx(0.003)
    assert plain.peak_memory_mb == 0
    assert defended.peak_memory_mb == 64 * 1024 * 4 / 2**20
    windows = [calls[start : start + 5] for start in range(len(calls) - 4)]
    assert all(base in window for window in windows)


def test_milliseconds_and_overhead_agree_though_a_row_is_timed_later_on_a_slower_machine(toy, machine):
    run(*toy, *FLAGS, "rfi")
    machine.pace = 1.3
    assert costs(run(*toy, *FLAGS, "rfi,tte")) == {"none": (1, 1, []), "rfi": (1, 1, []), "tte": (10, 10, [])}
    machine.pace = 3  # too far from the stored time for that to stand
    rows = costs(run(*toy, *FLAGS, "rfi,tte,logit-scale@scale=2"))
    assert rows["none"] == (3, 1, [])
    assert rows["tte"] == (30, 10, [])


def test_a_disturbed_timing_is_flagged_and_the_next_run_mends_it_in_mlflow_too(toy, machine, mlflow_database):
    machine.pace = 50
    machine.busy = True
    assert "noisy-timing" in cli("run", *toy, *FLAGS, "tte").out
    _, runs = helpers.mlflow_runs()
    assert all("flag.noisy-timing" in run.data.tags for run in runs)
    machine.pace = 1
    machine.busy = False
    assert cli("run", *toy, *FLAGS, "tte").status == 0
    assert costs({row["defense"]: row for row in helpers.records()}) == {"none": (1, 1, []), "tte": (10, 10, [])}
    _, runs = helpers.mlflow_runs()
    assert sorted(round(1000 * run.data.metrics["cost/latency_ms"]) for run in runs) == [1, 10]
    assert not any("flag.noisy-timing" in run.data.tags for run in runs)


def test_a_passing_disturbance_is_waited_out(toy, machine, monkeypatch):
    answers = iter([False, True])  # quiet before the first attempt, and busy by its end
    monkeypatch.setattr(contention, "is_busy", lambda: next(answers, False))
    assert costs(run(*toy, *FLAGS, "none")) == {"none": (1, 1, [])}


def test_waiting_for_a_core_counts_as_disturbed(toy, machine, monkeypatch):
    monkeypatch.setattr(stopwatch, "MAX_WAITING", REAL_MAX_WAITING)
    monkeypatch.setattr(contention, "seconds_waited", lambda threads="": 1e3 * machine.calls)
    assert run(*toy, *FLAGS, "none")["none"]["flags"] == ["noisy-timing"]


def test_an_unsteady_baseline_counts_as_disturbed(toy, machine, monkeypatch):
    def unsteady_clock(model, images):
        seconds = machine.clock(model, images)
        return 5 * seconds if machine.calls % 2 else seconds

    monkeypatch.setattr(stopwatch, "MAX_SPREAD", REAL_MAX_SPREAD)
    monkeypatch.setattr(stopwatch, "MAX_REPEATS", 10)
    monkeypatch.setattr(stopwatch, "_seconds_of_call", unsteady_clock)
    assert run(*toy, *FLAGS, "none")["none"]["flags"] == ["noisy-timing"]


def test_a_timing_is_kept_until_the_hardware_changes_or_it_is_redone(toy, machine, monkeypatch):
    run(*toy, *FLAGS, "none")
    machine.pace = 1.2
    assert costs(run(*toy, *FLAGS, "none"))["none"] == (1, 1, [])
    assert costs(run(*toy, *FLAGS, "none", "--redo", "timing"))["none"] == (1.2, 1, [])
    machine.pace = 1.1
    monkeypatch.setattr("bench.machine.devices.describe", lambda device, threads: "another machine")
    row = run(*toy, *FLAGS, "none")["none"]
    assert row["timing"]["hardware"] == "another machine"
    assert row["latency_ms"] == pytest.approx(0.0011)


def test_really_busy_cores_are_noticed(toy, monkeypatch):
    monkeypatch.setattr(stopwatch, "MAX_WAITING", REAL_MAX_WAITING)
    monkeypatch.setattr(stopwatch, "MAX_SPREAD", REAL_MAX_SPREAD)
    monkeypatch.setattr(contention, "MIN_CORE_SHARE", REAL_MIN_CORE_SHARE)
    monkeypatch.setattr(contention, "SPIN_SECONDS", REAL_SPIN_SECONDS)
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])  # children inherit it, so one core is enough to fill
    spinners = [subprocess.Popen(spin, stdout=subprocess.PIPE) for _ in range(2)]
    try:
        for spinner in spinners:
            spinner.stdout.readline()
        result = cli("run", *toy, *FLAGS, "rfi", "--no-tracking")
    finally:
        os.sched_setaffinity(0, allowed)
        for spinner in spinners:
            spinner.kill()
            spinner.communicate()
    assert "The machine is busy" in result.err
    assert [row["flags"] for row in helpers.records()] == [["noisy-timing"]] * 2
