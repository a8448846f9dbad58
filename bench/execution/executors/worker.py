"""What a worker process does, on this machine or on a cluster."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.config import imports
from bench.errors import InputError
from bench.execution import tasks
from bench.execution.planning import audit
from bench.execution.planning.planner import Planner
from bench.execution.run import Run
from bench.machine import cuda, devices, streams
from bench.store.cell_folder import Span
from bench.store.manifest import Job, Manifest
from bench.store.plan import ModelPlan
from bench.store.redo import Redo
from bench.store.status import unfinished_cells
from bench.store.store import Store


@dataclass(frozen=True)
class Worker:
    """All that another process needs to open an experiment and work on it. It is small, and can be pickled."""

    results: Path
    experiment_id: str
    device: str
    cores: int | None = None
    files: tuple[tuple[Path, bytes], ...] = ()
    """Users' files as the command first ran them, whatever has been edited since."""

    @classmethod
    def for_run(cls, run: Run, device: str, cores: int | None = None) -> "Worker":
        """What another process needs in order to work on `run` on this `device`, in a form that can be pickled.

        It carries the text of the user's plugin files, so that later edits don't reach the run. Without `cores`, the
        worker uses all that its process has.
        """
        return cls(run.store.root, run.manifest.id, device, cores, tuple(imports.files_run().items()))

    def manifest(self, store: Store) -> Manifest:
        """Reads the experiment's stored settings. Raises InputError on a node that can't see the results folder."""
        manifest = store.manifest(self.experiment_id)
        if manifest is None:
            raise InputError(f"{self.results} has no experiment {self.experiment_id}. Is it on a shared file system?")
        return manifest

    def plan_model(self, model_index: int, redo: Redo = Redo()) -> None:
        """Fits, checks and times one model's defences on a cluster node, and stores which attacks each will get.

        The checks look for what calls for other attacks, such as randomness or masked gradients. `redo` names what to
        measure again, whatever is stored.
        """
        with self._opened() as run, devices.arithmetic():  # deterministic float32, as in the attacks
            Planner(run, model_index).prepare(redo)

    def run_job(
        self,
        job: Job,
        plan: ModelPlan | None = None,
        *,
        seed: int | None = None,
        cheap_only: bool = False,
        deadline: float = math.inf,
    ) -> None:
        """Runs, in this worker's process, the attacks on up to 500 images of one model under one defence.

        `plan` lists those attacks, and is read from the store if it isn't given. `seed` chooses another of the same
        command's seeds. `cheap_only` leaves out the expensive attacks, and work stops after the `deadline`.
        """
        with self._opened() as opened:
            run = opened if seed is None else opened.for_seed(seed)
            plan = plan or run.store.plan(run.manifest, job.model_index)
            if plan:
                tasks.run_job(run, job, plan, cheap_only=cheap_only, deadline=deadline)

    def audit_block(self, model_index: int, block: Span, deadline: float = math.inf) -> None:
        """Runs adaptive attacks (the audit) on one range of images, for the defences that seem to beat the baseline.

        They come in rounds, each planned from the results so far, until none is due or the clock passes `deadline`. It
        does nothing until every defence of the model has finished its other work there. A cluster node calls
        it after each job, so that the last to finish goes straight on, and no round waits in Slurm's queue.
        """
        with self._opened() as run:
            jobs = [job for job in run.manifest.jobs() if job.model_index == model_index and job.span == block]
            while plan := _plan_with_audit_to_run(run, jobs):
                for job in jobs:
                    if time.time() > deadline:
                        return
                    tasks.run_job(run, job, plan, deadline=deadline)

    @contextmanager
    def _opened(self) -> Iterator[Run]:
        """Gives this process's `Run` for the length of a `with` block, in which users' code may be called.

        Their files are imported as they were when the command began, whatever has been edited since. Their prints go to
        stderr, which keeps stdout for results.
        """
        with imports.frozen(dict(self.files), rerun=False), streams.stdout_to_stderr():
            yield _open_once(self)


@cache
def _open_once(worker: Worker) -> Run:
    """Opens a worker's experiment in this process. It is cached, so that later jobs find the models loaded."""
    store = Store(worker.results)
    manifest = worker.manifest(store)
    device = devices.pick(worker.device)
    sys.path.append(manifest.experiment.folder)  # so that modules in the user's working folder can be imported
    devices.keep_freed_memory()  # an allocator setting that speeds up passes on a CPU
    cuda.claim(device)  # makes it the default GPU, and fails now if it can't be used
    run = Run.open(store, manifest, device, worker.cores or devices.cores())
    # Plugins are loaded before the model, as in the command's own process.
    _ = run.plugins.defenses, run.plugins.attacks
    return run


def _plan_with_audit_to_run(run: Run, jobs: list[Job]) -> ModelPlan | None:
    """The model's stored plan, if it has adaptive attacks (the audit) to run now on the images of `jobs`.

    `jobs` are one range of images under every defence. The audit goes in rounds, each planned from the results so far.
    So once the jobs are all finished, the next is planned here, under a lock so that only one node adds it. None while
    other work is unfinished, and once no round is due.
    """
    store = run.store
    model_index = jobs[0].model_index
    with store.lock(f"plan-{run.manifest.id}-{model_index}"):
        plan = store.plan(run.manifest, model_index)
        # With the audit off, or at most 500 images in all, no range gets an audit of its own.
        if plan is None or not audit.goes_by_blocks(run.manifest, model_index):
            return None
        # The rounds that are chosen from all images at the end are run as ordinary jobs, so leave them out.
        by_blocks = plan.without_final_audit()
        unfinished = []
        for job in jobs:
            unfinished += unfinished_cells(store, by_blocks, job, store.failures(run.manifest, job))
        if unfinished:
            # If each unit of work (cell) that is left belongs to a round of the audit, this node helps to run it.
            is_only_audit = all(row.round_of(cell) for row, cell in unfinished)
            return by_blocks if is_only_audit else None
        # `plan_block_rounds` adds any round that is due to this very plan, and stores it.
        run.plans[model_index] = plan
        return plan.without_final_audit() if audit.plan_block_rounds(run, jobs) else None
