from types import SimpleNamespace

import pytest

from bench.machine import contention


@pytest.mark.parametrize("readings_before_the_wait", [0, 1, 2])
def test_a_wait_for_a_core_between_two_readings_does_not_move_the_clock(monkeypatch, readings_before_the_wait):
    readings = []

    def waited_so_far():
        readings.append(None)
        return 5.0 if len(readings) > readings_before_the_wait else 0.0

    monkeypatch.setattr(contention, "seconds_waited", lambda threads: waited_so_far())
    monkeypatch.setattr(contention, "time", SimpleNamespace(perf_counter=lambda: 100 + waited_so_far()))
    assert contention.undisturbed_clock() == 100
