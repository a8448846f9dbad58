import time

import torch

from bench.machine import devices
from benchmarks.timing import time_ratio


def test_neither_a_drift_nor_one_stall_moves_the_ratio():
    slowness = iter([1, 1, 2, 2, 3, 50, 4, 4, 5, 5])
    assert time_ratio(lambda: 2 * next(slowness), lambda: next(slowness), turns=5) == 2


def test_the_two_sides_take_turns_at_going_first():
    calls = []
    time_ratio(lambda: calls.append("ours") or 1, lambda: calls.append("peer") or 1, turns=2)
    assert calls == ["peer", "ours", "ours", "peer"]


def test_the_clock_counts_time_asleep_which_cpu_time_would_miss():
    assert devices.undisturbed_seconds(lambda: time.sleep(0.02), torch.device("cpu")) > 0.015
