"""Notices when other processes keep this one from the cores."""

import contextlib
import time
from pathlib import Path

# Long enough to span several of the scheduler's turns.
SPIN_SECONDS = 0.05
MIN_CORE_SHARE = 0.8


def is_busy() -> bool:
    """Whether a thread that wants a whole core gets clearly less."""
    started = time.perf_counter()
    used = time.thread_time()
    while time.perf_counter() - started < SPIN_SECONDS:
        pass
    return time.thread_time() - used < MIN_CORE_SHARE * (time.perf_counter() - started)


def seconds_waited(threads: str = "self/task/*") -> float:
    """How long this process's threads have been ready to run but had no core. Always 0 without Linux's counters."""
    nanoseconds = 0
    for counters in Path("/proc").glob(f"{threads}/schedstat"):
        with contextlib.suppress(OSError):  # the thread has just ended
            nanoseconds += int(counters.read_text().split()[1])
    return nanoseconds / 1e9


def undisturbed_clock() -> float:
    """Seconds, on a clock that stands still while this thread waits for a core."""
    return time.perf_counter() - seconds_waited("thread-self")
