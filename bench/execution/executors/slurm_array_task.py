"""What one task of a Slurm array does, and what becomes of it at its time limit."""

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
from bench.execution.executors.worker import Worker
from bench.machine import cuda, devices
from bench.store.manifest import Job, Manifest
from bench.store.plan import WHOLE_JOB
from bench.store.redo import Redo
from bench.store.status import unfinished_cells
from bench.store.store import Store

MAX_FRUITLESS_TRIES = 3
# Slurm sends the same signal at pre-emption and at the time limit. The latter may come this many seconds early.
EARLY_SIGNAL_SECONDS = 120


@dataclass
class SlurmArrayTask:
    """One task of a Slurm array: it plans a model, or runs some jobs. Run again, it repeats nothing finished."""

    worker: Worker
    model_to_plan: int | None = None
    jobs: tuple[Job, ...] = ()
    redo: Redo = Redo()
    cheap_only: bool = False
    deadline: float = math.inf
    fruitless_tries: int = 0
    """How many times in a row it has reached its time limit with nothing stored."""
    _started: float = field(default=0, init=False)
    _files_at_start: int = field(default=0, init=False)

    def __call__(self) -> None:
        """Runs on a cluster node: fits one model's defences and chooses their attacks, or runs some of those attacks.

        A job attacks one defence on up to 500 images. Whichever task finishes a model's last job on them goes on with
        the adaptive attacks on any gain there (`audit_block`), unless `cheap_only` leaves slow work for later. The
        start time and the count of stored files are noted, so that `checkpoint` can tell whether this try got anywhere.
        """
        self._started = time.time()
        self._files_at_start = self._count_stored_files()
        with _preemption_passes_through():
            try:
                # This runs a kernel, so that a broken GPU is reported before any work.
                cuda.claim(devices.pick(self.worker.device))
            except InputError as error:
                self._fail_all(f"the Slurm node {socket.gethostname()} can't use its GPU: {error}")
                raise
            if self.model_to_plan is not None:
                self.worker.plan_model(self.model_to_plan, self.redo)
            for job in self.jobs:
                if time.time() < self.deadline:
                    self.worker.run_job(job, cheap_only=self.cheap_only, deadline=self.deadline)
                if time.time() < self.deadline and not self.cheap_only:
                    self.worker.audit_block(job.model_index, job.span, self.deadline)

    def checkpoint(self) -> Any:
        """Returns what to requeue, or None. submitit calls this at pre-emption and at the time limit.

        A step that never finishes within the time limit is marked failed, so that it isn't requeued for ever.
        """
        from submitit.helpers import DelayedSubmission

        _, manifest = self._open_store()
        minutes = manifest.resources.slurm.minutes
        # Both causes send the same signal, so the clock tells them apart. Being pre-empted isn't held against a task.
        has_timed_out = time.time() - self._started > 60 * minutes - EARLY_SIGNAL_SECONDS
        if self._count_stored_files() > self._files_at_start:
            tries = 0
        else:
            tries = self.fruitless_tries + 1 if has_timed_out else self.fruitless_tries
        if tries < MAX_FRUITLESS_TRIES:
            return DelayedSubmission(replace(self, fruitless_tries=tries))
        cause = f"outlasted its Slurm job {tries} times. Raise --slurm-minutes, which is {minutes}"
        if self.model_to_plan is not None:
            self._fail_all(f"fitting and timing this model's defences {cause}")
            return None
        self._fail_current_cell(f"one stage {cause}")
        # Requeue it for its other stages, which may well finish in time.
        return DelayedSubmission(replace(self, fruitless_tries=0))

    def _open_store(self) -> tuple[Store, Manifest]:
        """Opens the results folder and reads the experiment's manifest."""
        store = Store(self.worker.results)
        return store, self.worker.manifest(store)

    def _count_stored_files(self) -> int:
        """Counts the stored files of the kind that this task writes: what fitting defences leaves, or attacks' results.

        `checkpoint` compares this with the count at the start, to tell a task that is slow from one that is stuck.
        """
        store, manifest = self._open_store()
        if self.model_to_plan is not None:
            # These folders hold the fits, each model's outputs on a few images, and its checks and timings. A name that
            # starts with a dot is a half-written file.
            return sum(len(list(store.root.glob(f"{folder}/[!.]*"))) for folder in ("fitted", "probes", "notes"))
        plans = store.plans(manifest)
        count = 0
        for job in self.jobs:
            if plan := plans[job.model_index]:
                # Each step of work (cell) on a defence and eps (row) stores a file for each range of images. Those in
                # the job's range (`span`) count.
                cells = [cell for row in plan.rows for cell in row.cells(job.span)]
                count += sum(len(store.cell(cell.key).covering(*job.span)) for cell in cells)
        return count

    def _fail_all(self, cause: str) -> None:
        """Records `cause` as the failure of all this task's work, so that it is reported and not submitted again.

        For a task that was to fit a model's defences, that is all work on that model. `WHOLE_JOB` is the key for a
        failure of no one attack in particular. An earlier cause is kept.
        """
        store, manifest = self._open_store()
        for job in manifest.jobs():
            if job in self.jobs or job.model_index == self.model_to_plan:
                store.save_failures(manifest, job, {WHOLE_JOB: cause} | store.failures(manifest, job))

    def _fail_current_cell(self, cause: str) -> None:
        """Records as failed the attack stage that keeps outlasting Slurm's time limit, so that a requeue skips it.

        That is taken to be the first stage that this task would run if it started again.
        """
        store, manifest = self._open_store()
        for own_job in self.jobs:
            plan = store.plan(manifest, own_job.model_index)
            if plan is None:
                continue
            # A job is one defence on one range of images. After each of its own, a task runs the adaptive attacks on
            # those images for every defence.
            same_block = [own_job._replace(defense_index=defense) for defense in range(len(manifest.defenses))]
            for job in [own_job, *same_block]:
                failures = store.failures(manifest, job)
                for row, cell in unfinished_cells(store, plan, job, failures, cheap_only=self.cheap_only)[:1]:
                    # `cell` is that first stage, in the plan `row`. Of another defence's stages, only the adaptive
                    # attacks are this task's to run.
                    is_adaptive_attack = row.round_of(cell) is not None
                    if job == own_job or is_adaptive_attack:
                        store.add_failure(manifest, job, cell.key, cause)
                        return


class _Preempted(BaseException):
    """Unwinds the stack past every handler of a plugin's errors."""


@contextmanager
def _preemption_passes_through() -> Iterator[None]:
    """Lets submitit end the process when Slurm pre-empts it, without that counting as a plugin's failure.

    Its signal handler requeues the job and calls `sys.exit`. Our code catches `SystemExit` around plugins, so the exit
    travels as `_Preempted` until it is out of the `with` block.
    """
    from submitit import JobEnvironment

    preemption_signal = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"]
    requeue = signal.getsignal(preemption_signal)

    def handle(received: int, frame: FrameType | None) -> None:
        """Calls submitit's signal handler, and turns its exit into an exception that no plugin's guard catches."""
        try:
            if callable(requeue):
                requeue(received, frame)
        except SystemExit:
            raise _Preempted from None

    signal.signal(preemption_signal, handle)
    try:
        yield
    except _Preempted:
        sys.exit(-1)
