"""Shows how far a run is: bars on a terminal, an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bench.errors import say
from bench.machine import crashes
from bench.machine.bars import LOG_SECONDS, new_display
from bench.store.manifest import Manifest
from bench.store.store import Store
from bench.views import status


@contextmanager
def monitor(store: Store, manifest: Manifest, on_job_done: Callable[[], None]) -> Iterator[Callable[[], None]]:
    """Yields a function to call often. It reads the store, so it works whoever does the work."""
    with new_display() as bars:
        bar = bars.add_task("starting")
        started = logged = time.monotonic()
        first = _survey(store, manifest)
        skipped, done = first.seconds_in_all - sum(first.seconds_left.values()), first.counts()["done"]
        surveyed = started

        def refresh() -> None:
            nonlocal logged, done, surveyed
            crashes.stop_if_interrupted()
            now = time.monotonic()
            if now < surveyed:
                return
            progress = _survey(store, manifest)
            surveyed = now + max(0.5, 20 * (time.monotonic() - now))  # a large store is listed less often
            left, counts = sum(progress.seconds_left.values()), progress.counts()
            finished = progress.seconds_in_all - skipped - left
            # The estimate, corrected by how it has fared once enough of the work is done.
            remaining = left * (now - started) / finished if finished > 0.1 * left else left / max(1, counts["running"])
            text = f"{counts['done']}/{len(progress.states)} blocks done, about {status.duration(remaining)} remaining"
            bars.update(bar, total=max(finished + left, 1e-9), completed=finished, description=text)
            if bars.disable and now - logged > max(LOG_SECONDS, (now - started) / 10):
                say(text)
                logged = now
            if counts["done"] > done:
                done = counts["done"]
                on_job_done()

        yield refresh


def _survey(store: Store, manifest: Manifest) -> status.Progress:
    """Of all the command's seeds together."""
    whole = status.Progress()
    for seed, each in enumerate(store.with_other_seeds(manifest)):
        part = status.survey(store, each)
        whole.seconds_in_all += part.seconds_in_all
        for job, state in part.states.items():
            own = job._replace(model=seed * len(manifest.models) + job.model)
            whole.states[own], whole.seconds_left[own] = state, part.seconds_left[job]
    return whole
