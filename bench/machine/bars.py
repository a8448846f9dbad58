"""Progress inside a fit: bars on a terminal, an occasional line in a log."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from bench.errors import say

LOG_SECONDS = 20
"""The shortest time between two lines of progress where there is no terminal."""

T = TypeVar("T")

_open_displays: list[tuple[Progress, str]] = []
"""The display and the title of each `showing` block that is open, the innermost last."""


def new_display() -> Progress:
    """A display of progress bars on standard error that vanishes when it ends. Without a terminal it is disabled.

    It shows the user that long work, such as fitting a defence, is going on.
    """
    console = Console(stderr=True)
    return Progress(
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=False,
    )


@contextmanager
def showing(title: str) -> Iterator[None]:
    """Shows a pulsing progress bar with this title during long work, such as fitting a defence.

    The display is kept in `_open_displays` meanwhile, so that `track` can add a bar to it for any loop inside.
    """
    with new_display() as display:
        display.add_task(title, total=None)
        _open_displays.append((display, title))
        try:
            yield
        finally:
            _open_displays.pop()


def track(steps: Sequence[T], name: str) -> Iterator[T]:
    """Yields `steps`, and shows how many are done: as a bar called `name`, or without a terminal as occasional lines.

    Nothing is shown unless a caller has opened a progress display with `showing`, so any long loop can use this.
    """
    if not _open_displays:
        yield from steps
        return
    display, title = _open_displays[-1]
    bar = display.add_task(name, total=len(steps))
    last_logged = time.monotonic()
    for done, step in enumerate(steps, 1):
        yield step
        display.advance(bar)
        if display.disable and time.monotonic() - last_logged > LOG_SECONDS:
            say(f"{title}: {done:,}/{len(steps):,} {name}")
            last_logged = time.monotonic()
    display.remove_task(bar)
