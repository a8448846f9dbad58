"""Notices when other processes compete for the CPU, which would spoil a timing."""

import contextlib
import time
from pathlib import Path

SPIN_SECONDS = 0.05
"""How long `is_busy` spins: long enough to span several of the scheduler's turns."""

MIN_CORE_SHARE = 0.8
"""The share of a core that a spinning thread must get for the machine to count as quiet."""


def is_busy() -> bool:
    """Whether other processes compete for the CPU, so that a timing made now would be too long.

    This thread spins briefly, and the machine is busy if it gets less than `MIN_CORE_SHARE` of a core.
    """
    wall_start = time.perf_counter()
    cpu_start = time.thread_time()
    while time.perf_counter() - wall_start < SPIN_SECONDS:
        pass
    cpu_seconds = time.thread_time() - cpu_start
    wall_seconds = time.perf_counter() - wall_start
    return cpu_seconds < MIN_CORE_SHARE * wall_seconds


def seconds_waited(threads: str = "self/task/*") -> float:
    """How long threads have been ready to run but had no core, in total. Always 0 without Linux's counters.

    Its rise during a timing shows how much other processes disturbed that.

    Args:
        threads: A pattern for their folders in /proc. By default, all threads of this process.
    """
    nanoseconds = 0
    for schedstat in Path("/proc").glob(f"{threads}/schedstat"):
        with contextlib.suppress(OSError):  # the thread has just ended
            # The file gives a thread's nanoseconds on a core, and then those spent waiting for one.
            _running, waiting, *_ = schedstat.read_text().split()
            nanoseconds += int(waiting)
    return nanoseconds / 1e9


def undisturbed_clock() -> float:
    """Seconds on a clock that stops while this thread waits for a core, so that timings leave out that wait."""
    own_thread = "thread-self"  # the calling thread's folder in /proc
    while True:
        waited = seconds_waited(own_thread)
        now = time.perf_counter()
        # A wait between these two readings would be in only one of them, and make the clock jump.
        if seconds_waited(own_thread) == waited:
            return now - waited
