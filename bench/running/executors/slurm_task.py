"""What one element of a Slurm array does, and what becomes of it at its time limit."""

import math
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from bench.errors import InputError
from bench.machine import cuda, devices
from bench.reuse.redo import Redo
from bench.running.executors.worker import Worker
from bench.store.manifest import Job, Manifest
from bench.store.plan import WHOLE_JOB
from bench.store.store import Store
from bench.views.status import unfinished_cells

MAX_FRUITLESS_TRIES = 3
# Slurm sends the same signal at pre-emption. That of the time limit may come this many seconds early.
EARLY_SIGNAL_SECONDS = 120


@dataclass
class Task:
    """One element of an array. Running it again repeats nothing that it finished."""

    worker: Worker
    model: int | None = None
    jobs: tuple[Job, ...] = ()
    redo: Redo = Redo()
    cheap_only: bool = False
    deadline: float = math.inf
    fruitless: int = 0
    """How many times in a row it has reached its time limit with nothing stored."""
    _began: float = field(default=0, init=False)
    _stored_before: int = field(default=0, init=False)

    def __call__(self) -> None:
        self._began, self._stored_before = time.time(), self._count_stored()
        with _preemption_passes_through():
            try:
                cuda.claim(devices.pick(self.worker.device))
            except InputError as error:
                self._fail_all(f"the Slurm node {socket.gethostname()} can't use its GPU: {error}")
                raise
            if self.model is not None:
                self.worker.prepare(self.model, self.redo)
            for job in self.jobs:
                if time.time() < self.deadline:
                    self.worker.run(job, cheap_only=self.cheap_only, deadline=self.deadline)
                if time.time() < self.deadline and not self.cheap_only:
                    self.worker.audit(job.model, job.span, self.deadline)

    def checkpoint(self) -> Any:
        """submitit calls this at pre-emption or the time limit, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        minutes = self._open()[1].resources.slurm.minutes
        has_timed_out = time.time() - self._began > 60 * minutes - EARLY_SIGNAL_SECONDS
        fruitless = 0 if self._count_stored() > self._stored_before else self.fruitless + has_timed_out
        if fruitless < MAX_FRUITLESS_TRIES:
            return DelayedSubmission(replace(self, fruitless=fruitless))
        cause = f"outlasted its Slurm job {fruitless} times. Raise --slurm-minutes, which is {minutes}"
        if self.model is not None:
            self._fail_all(f"fitting and timing this model's defences {cause}")
            return None
        self._fail_next_cell(f"one stage {cause}")
        return DelayedSubmission(replace(self, fruitless=0))

    def _open(self) -> tuple[Store, Manifest]:
        store = Store(self.worker.results)
        return store, self.worker.manifest(store)

    def _count_stored(self) -> int:
        store, manifest = self._open()
        if self.model is not None:
            return sum(len(list(store.root.glob(f"{folder}/[!.]*"))) for folder in ("fitted", "probes", "notes"))
        plans = store.plans(manifest)
        return sum(
            len(store.cell(cell.key).covering(*job.span))
            for job in self.jobs
            if (plan := plans[job.model])
            for row in plan.rows
            for cell in row.cells(job.span)
        )

    def _fail_all(self, cause: str) -> None:
        store, manifest = self._open()
        for job in manifest.jobs():
            if job in self.jobs or job.model == self.model:
                store.save_failures(manifest, job, {WHOLE_JOB: cause} | store.failures(manifest, job))

    def _fail_next_cell(self, cause: str) -> None:
        """That of its first unfinished job, or of the audit that follows it."""
        store, manifest = self._open()
        for own in self.jobs:
            plan = store.plan(manifest, own.model)
            for job in [own, *(own._replace(defense=each) for each in range(len(manifest.defenses)))]:
                todo = (
                    unfinished_cells(store, plan, job, store.failures(manifest, job), cheap_only=self.cheap_only)
                    if plan
                    else []
                )
                if todo and (job == own or todo[0][0].round_of(todo[0][1])):
                    store.add_failure(manifest, job, todo[0][1].key, cause)
                    return


class _Preempted(BaseException):
    pass


@contextmanager
def _preemption_passes_through() -> Iterator[None]:
    """submitit's signal handler ends with `sys.exit`, which a job would record as a plugin's failure."""
    from submitit import JobEnvironment

    number = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
    requeue = signal.getsignal(number)

    def handle(received: int, frame: FrameType | None) -> None:
        try:
            if callable(requeue):
                requeue(received, frame)
        except SystemExit:
            raise _Preempted from None

    signal.signal(number, handle)
    try:
        yield
    except _Preempted:
        sys.exit(-1)
