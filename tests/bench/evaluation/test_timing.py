"""The wall-clock column. No test here depends on how fast the machine is."""

import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.evaluation.timing import estimates, readings, stopwatch
from bench.evaluation.timing.readings import Reading
from bench.machine import contention, devices
from benchmarks.emulated_gpu import emulated_gpu
from reports.timing import milliseconds_text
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
        self.is_cpu_time = True
        self.busy = False
        self.cores_in_use = 0
        self.calls = 0
        monkeypatch.setattr(readings, "take", self.take)
        monkeypatch.setattr(stopwatch, "measure_latency", partial(stopwatch.measure_latency, pause_seconds=0))
        monkeypatch.setattr(contention, "is_busy", lambda: self.busy)
        monkeypatch.setattr(contention, "cores_in_use", lambda: (self.cores_in_use, 16))
        monkeypatch.setattr(contention, "has_hyperthreads", lambda: False)
        monkeypatch.setattr(contention, "seconds_waited", lambda threads="": 0.0)
        monkeypatch.setattr(contention, "MIN_CORE_SHARE", REAL_MIN_CORE_SHARE)

    def take(self, model, images):
        passes = next(part.passes for part in model.modules() if hasattr(part, "passes"))
        before = passes.forward
        self.calls += 1
        model(images)
        return Reading(1e-6 * self.pace * (passes.forward - before) / len(images), self.is_cpu_time)


@pytest.fixture
def machine(monkeypatch):
    return Machine(monkeypatch)


def costs(rows):
    """For each defence: its microseconds an image and its overhead, either of which may be None."""
    return {
        name: (row["latency_ms"] and round(1000 * row["latency_ms"], 6), row["overhead"] and round(row["overhead"], 6))
        for name, row in rows.items()
    }


def test_overhead_is_the_ratio_to_the_base_model_timed_beside_it(monkeypatch):
    base = torch.nn.Identity()
    slow = torch.nn.ReLU()
    calls = []

    def clock(model, images):
        calls.append(model)
        return Reading(1e-6 if model is base else 3e-6)

    monkeypatch.setattr(readings, "take", clock)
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
    assert costs(run(*toy, *FLAGS, "rfi,tte")) == {"none": (1, 1), "rfi": (1, 1), "tte": (10, 10)}
    machine.pace = 3  # too far from the stored time for that to stand
    rows = costs(run(*toy, *FLAGS, "rfi,tte,logit-scale@scale=2"))
    assert rows["none"] == (3, 1)
    assert rows["tte"] == (30, 10)


def test_a_spoiled_timing_is_withdrawn_and_the_next_run_mends_it_in_mlflow_too(toy, machine, mlflow_database):
    assert cli("run", *toy, *FLAGS, "tte").status == 0
    machine.is_cpu_time = False
    machine.pace = 50
    machine.busy = True
    assert "No time for any row: the machine was busy" in cli("run", *toy, *FLAGS, "tte", "--redo", "timing").out
    for logged in helpers.mlflow_runs()[1]:
        assert "busy" in logged.data.tags["untimed"]
        assert math.isnan(logged.data.metrics["cost/overhead"])
        assert math.isnan(logged.data.metrics["cost/latency_ms_high"])
    machine.pace = 1
    machine.busy = False
    assert cli("run", *toy, *FLAGS, "tte").status == 0
    assert costs({row["defense"]: row for row in helpers.records()}) == {"none": (1, 1), "tte": (10, 10)}
    _, runs = helpers.mlflow_runs()
    assert sorted(round(1000 * run.data.metrics["cost/latency_ms"]) for run in runs) == [1, 10]
    assert sorted(round(run.data.metrics["cost/overhead_low"]) for run in runs) == [1, 10]
    assert not any("untimed" in run.data.tags for run in runs)


def test_a_timing_that_an_earlier_release_marked_as_noisy_is_not_shown(toy, machine, monkeypatch):
    measure = stopwatch.measure_latency

    def marked(*arguments, **options):
        return measure(*arguments, **options).model_copy(update={"noisy": True})

    monkeypatch.setattr(stopwatch, "measure_latency", marked)
    row = run(*toy, *FLAGS, "none")["none"]
    assert (row["timing"], row["untimed"], row["flags"]) == (None, "the machine was busy", [])


def test_a_defence_that_sets_its_batch_size_is_timed_at_that_size(toy, machine):
    rows = run(*toy, *FLAGS, "soap@steps=1@batch=10,soap@steps=1@batch=300")
    assert [row["timing"]["batched"]["batch"] for row in rows.values()] == [256, 10, 300]


def test_a_passing_disturbance_is_waited_out(toy, machine, monkeypatch):
    machine.is_cpu_time = False
    answers = iter([True])
    monkeypatch.setattr(contention, "is_busy", lambda: next(answers, False))
    assert costs(run(*toy, *FLAGS, "none")) == {"none": (1, 1)}


@pytest.mark.parametrize(
    ("cores_in_use", "waits", "holds"),
    [(0, True, True), (1, False, True), (1, True, False), (4, False, False)],
    ids=["threads wait for each other", "room enough", "threads wait for others", "a helper may have lacked a core"],
)
def test_the_wall_clock_needs_free_cores(toy, machine, monkeypatch, cores_in_use, waits, holds):
    machine.is_cpu_time = False
    machine.cores_in_use = cores_in_use
    monkeypatch.setattr(stopwatch, "MAX_WAITING", REAL_MAX_WAITING)
    monkeypatch.setattr(contention, "seconds_waited", lambda threads="": 1e3 * machine.calls * waits)
    assert costs(run(*toy, *FLAGS, "none")) == {"none": (1, 1) if holds else (None, None)}


def test_busy_hyperthreads_leave_only_the_overhead_until_a_quiet_run(toy, machine, monkeypatch):
    monkeypatch.setattr(contention, "has_hyperthreads", lambda: True)
    machine.cores_in_use = 12
    machine.pace = 1.4
    assert costs(run(*toy, *FLAGS, "tte")) == {"none": (None, 1), "tte": (None, 10)}
    assert "No milliseconds for any row" in cli("report").out
    machine.cores_in_use = 0
    machine.pace = 1
    assert costs(run(*toy, *FLAGS, "tte")) == {"none": (1, 1), "tte": (10, 10)}


@pytest.mark.parametrize(("other_turn", "is_shared"), [(0, False), (0.002, True)])
def test_another_programs_turns_on_a_gpu_are_noticed(monkeypatch, other_turn, is_shared):
    now = [0.0]

    def round_trip(call, device):
        seconds = 2e-5 + other_turn * (now[0] % 0.02 < 0.01)  # it computes for half of the time
        now[0] += seconds
        return seconds

    monkeypatch.setattr(contention, "SPIN_SECONDS", REAL_SPIN_SECONDS)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(devices, "undisturbed_seconds", round_trip)
    with emulated_gpu():
        assert devices.is_gpu_shared(torch.device("cuda", 0)) == is_shared


def test_a_shared_gpu_gives_no_time(toy, machine, monkeypatch):
    machine.is_cpu_time = False
    monkeypatch.setattr(devices, "is_gpu_shared", lambda device: True)
    row = run(*toy, *FLAGS, "none")["none"]
    assert (row["overhead"], row["untimed"]) == (None, "another program was using the GPU")


def test_an_unsteady_baseline_gives_no_time(toy, machine, monkeypatch):
    def unsteady_clock(model, images):
        reading = machine.take(model, images)
        return Reading(5 * reading.seconds) if machine.calls % 2 else reading

    monkeypatch.setattr(stopwatch, "MAX_SPREAD", REAL_MAX_SPREAD)
    monkeypatch.setattr(stopwatch, "MAX_REPEATS", 10)
    monkeypatch.setattr(readings, "take", unsteady_clock)
    assert "unsteady" in run(*toy, *FLAGS, "none")["none"]["untimed"]


@pytest.mark.parametrize(
    ("measure", "per_call", "per_image", "batch"),
    [
        ("measure_latency", 0, 1, 4),
        ("measure_latency", 1, 0, 256),
        ("measure_slow", 0, 0.25, 8),
        ("measure_slow", 0, 3, 1),
    ],
)
def test_a_long_prediction_gets_a_batch_that_it_can_afford(monkeypatch, measure, per_call, per_image, batch):
    base = torch.nn.Identity()
    costly = torch.nn.ReLU()

    def clock(model, images):
        return Reading(1e-3 + 0.01 / len(images) if model is base else per_image + per_call / len(images))

    monkeypatch.setattr(readings, "take", clock)
    plain = stopwatch.measure_latency(base, base, torch.rand(4, 2), 256, "test")
    timing = estimates.scaled_to_baseline(getattr(stopwatch, measure)(base, costly, torch.rand(4, 2), 256, ""), plain)
    assert timing.batched.batch == batch
    assert timing.batched.median_ms == pytest.approx(1000 * (per_image + per_call / batch))
    assert timing.single.median_ms == pytest.approx(1000 * (per_image + per_call))


def in_another_thread(images):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sum, range(10**6)).result()


@pytest.mark.parametrize("call", [lambda _: time.sleep(0.02), in_another_thread, lambda _: subprocess.run("true")])
def test_work_outside_this_thread_is_never_taken_for_its_cpu_time(call, monkeypatch):
    monkeypatch.setattr(contention, "seconds_waited", lambda threads: 0.0)  # which may hide a short sleep
    assert not readings.take(call, torch.zeros(1)).is_cpu_time


@pytest.mark.parametrize("count", [3, 5, 6, 30])
def test_the_interval_holds_the_true_median_19_times_in_20(count):
    samples = np.random.default_rng(0).lognormal(0, 0.2, (1000, count))
    intervals = np.array([estimates.median_interval(values) for values in samples])
    assert 0.93 <= np.mean((intervals[:, 0] <= 1) & (intervals[:, 1] >= 1)) <= 0.985


def test_milliseconds_are_never_printed_with_an_exponent():
    texts = [milliseconds_text(value) for value in (999.4, 999.5, 12345.6, 0.12345, 9.9996e-5, 6.66e-5)]
    assert texts == ["999", "1,000", "12,346", "0.123", "0.0001", "0.0000666"]


def test_a_timing_is_kept_until_the_hardware_changes_or_it_is_redone(toy, machine, monkeypatch):
    run(*toy, *FLAGS, "none")
    machine.pace = 1.2
    assert costs(run(*toy, *FLAGS, "none"))["none"] == (1, 1)
    assert costs(run(*toy, *FLAGS, "none", "--redo", "timing"))["none"] == (1.2, 1)
    machine.pace = 1.1
    monkeypatch.setattr("bench.machine.devices.describe", lambda device, threads: "another machine")
    row = run(*toy, *FLAGS, "none")["none"]
    assert row["timing"]["hardware"] == "another machine"
    assert row["latency_ms"] == pytest.approx(0.0011)


SLEEPER = """
import time

class Sleeper:
    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        model.register_forward_pre_hook(lambda *_: time.sleep(0.02))
        return model
"""


def test_really_busy_cores_leave_a_sleeping_defence_untimed(toy, monkeypatch):
    Path("sleeper.py").write_text(SLEEPER)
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
        result = cli("run", *toy, *FLAGS, "sleeper.py:Sleeper", "--no-tracking")
    finally:
        os.sched_setaffinity(0, allowed)
        for spinner in spinners:
            spinner.kill()
            spinner.communicate()
    assert "The machine is busy" in result.err
    _, sleeper = helpers.records()
    assert sleeper["overhead"] is None
    assert sleeper["untimed"]
