"""Progress inside a fit: bars on a terminal, an occasional line in a log."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from bench.errors import say

LOG_SECONDS = 20
T = TypeVar("T")

_shown: list[tuple[Progress, str]] = []


def new_display() -> Progress:
    console = Console(stderr=True)
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False)


@contextmanager
def showing(title: str) -> Iterator[None]:
    """A bar that pulses for as long as the work lasts. `track` adds bars under it."""
    with new_display() as display:
        display.add_task(title, total=None)
        _shown.append((display, title))
        try:
            yield
        finally:
            _shown.pop()


def track(steps: Sequence[T], name: str) -> Iterator[T]:
    if not _shown:
        yield from steps
        return
    display, title = _shown[-1]
    bar = display.add_task(name, total=len(steps))
    logged = time.monotonic()
    for done, step in enumerate(steps, 1):
        yield step
        display.advance(bar)
        if display.disable and time.monotonic() - logged > LOG_SECONDS:
            say(f"{title}: {done:,}/{len(steps):,} {name}")
            logged = time.monotonic()
    display.remove_task(bar)
