"""The time and memory that a prediction takes, as reports get and print them."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from statistics import fmean

Interval = tuple[float, float]


@dataclass(frozen=True)
class BatchTiming:
    """The wall-clock time of a prediction at one batch size. The fields are JSON's keys."""

    batch: int
    median_ms: float | None
    """Per image. None, like the other milliseconds, where a busy machine let only the overhead be measured."""
    iqr_ms: float | None
    overhead: float
    """The time as a multiple of the undefended model's."""
    repeats: int
    ms_interval: Interval | None = None
    """The 95% interval of `median_ms`. None for a timing that was stored without intervals."""
    overhead_interval: Interval | None = None
    """The 95% interval of `overhead`."""


@dataclass(frozen=True)
class Timing:
    """The time and memory that a prediction takes. The fields are JSON's keys."""

    single: BatchTiming
    batched: BatchTiming
    peak_memory_mb: float
    hardware: str
    noisy: bool = False
    """Always False, as a timing that other work has spoiled is left out."""


def milliseconds_text(milliseconds: float) -> str:
    """A time for a table's cell, to three significant digits and with no exponent. A large one keeps all its digits."""
    rounded = float(f"{milliseconds:.3g}")  # first, as 999.5 rounds into the large ones
    return f"{Decimal(f'{rounded:g}'):f}" if rounded < 1000 else f"{milliseconds:,.0f}"


def mean_interval(intervals: list[Interval | None]) -> Interval | None:
    """The interval between the mean bounds of the seeds' `intervals`, without the missing ones. None if all are."""
    known = [interval for interval in intervals if interval]
    return (fmean(low for low, _ in known), fmean(high for _, high in known)) if known else None


def interval_text(intervals: list[Interval | None], show: Callable[[float], str]) -> str:
    """What follows a time in a table's cell: " [low, high]", the mean of the seeds' `intervals`, formatted by `show`.

    It is empty where there is no interval, or where the figure is exact, as the undefended model's overhead is.
    """
    low, high = mean_interval(intervals) or (0, 0)
    if low == high:
        return ""
    return f" [{show(low)}, {show(high)}]"
