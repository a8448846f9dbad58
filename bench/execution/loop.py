"""The loop that works through an experiment, breadth first: each block for every row before the next block."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

import torch

from bench.config.experiment import Resources
from bench.errors import say
from bench.execution.budget import Budget, OutOfTimeError
from bench.execution.executors import slurm
from bench.execution.executors.local import LocalExecutor
from bench.execution.planning import audit
from bench.execution.progress import Monitor
from bench.execution.run import Run
from bench.machine import devices
from bench.results import selection
from bench.store.manifest import Job, Manifest
from bench.store.redo import Redo
from bench.store.store import Store
from reports.analysis import summary
from reports.constants import BASELINE, BLOCK
from reports.result import Result


class Executor(Protocol):
    """A place where jobs run. The loop decides which jobs, and in what order."""

    def begin(self, runs: Sequence[Run], redo: Redo) -> None:
        """Gets every model of every seed planned, or at least starts that."""

    def complete(self, run: Run, jobs: Sequence[Job], monitor: Monitor, cheap_only: bool = False) -> None:
        """Gets `jobs` done, or only their cheap columns. Raises `OutOfTimeError`."""

    def close(self) -> None:
        """Ends the processes that must not outlive the command."""


@dataclass(frozen=True)
class Outcome:
    """How far a command got."""

    runs: list[Run]
    """One for each seed."""
    out_of_time: bool = False

    def results(self) -> list[Result]:
        """The results of every seed. If time ran out, they stand for the images that all rows have finished."""
        manifests = [run.manifest for run in self.runs]
        plans = [run.plans for run in self.runs]
        return selection.load(self.runs[0].store, [manifests], plans=plans, so_far=self.out_of_time)


def device_for(resources: Resources, store: Store) -> torch.device:
    """The device of the process that runs the loop. On a cluster that is the login node's CPU."""
    if resources.executor == "slurm":
        slurm.require_cluster(store.root)
        return torch.device("cpu")
    return devices.pick(resources.device)


def run_experiment(
    run: Run,
    *,
    redo: Redo = Redo(),
    track: Callable[[Manifest | None], object] | None = None,
    detach: bool = False,
    started: float | None = None,
) -> Outcome:
    """Computes whatever the store lacks for an experiment, under each of its seeds, as far as its budget goes.

    Args:
        run: The experiment, as `validation.validate` returned it.
        redo: What to measure again, whatever is stored.
        track: Logs results to MLflow. It is called with None at the start, and with the manifest as results come in.
        detach: Whether to return as soon as the jobs are submitted to Slurm.
        started: When the budget began, by the wall clock. By default, now.
    """
    resources = run.manifest.resources
    budget = Budget((started or time.time()) + (resources.budget or math.inf))
    runs = [run.for_seed(seed) for seed in run.manifest.siblings or [run.experiment.seed]]
    for each in runs:
        run.store.begin(each.manifest)
    if track:
        track(None)
    executor: Executor
    if resources.executor == "slurm":
        executor = slurm.SlurmExecutor(budget.deadline, detach)
    else:
        executor = LocalExecutor(budget, is_tracked=track is not None)
    try:
        with devices.arithmetic(), closing(executor):
            executor.begin(runs, redo)
            if not detach:
                with Monitor(runs, track) as monitor:
                    _Loop(runs, executor, monitor).finish()
    except OutOfTimeError:
        return Outcome(runs, out_of_time=True)
    return Outcome(runs)


@dataclass(frozen=True)
class _Loop:
    """The order of the work, which is the same on one machine and on a cluster."""

    runs: list[Run]
    executor: Executor
    monitor: Monitor

    def finish(self) -> None:
        """Attacks and audits every row of every seed, and marks the plans as finished."""
        for run in self.runs:
            self._complete_cheap_columns(run)
        self.monitor.show_early_table()
        largest_n = max(facts.n for facts in self.runs[0].manifest.models)
        for start in range(0, largest_n, BLOCK):
            for run in self.runs:
                self._complete_block(run, start)
            self.monitor.show_early_table()
        for run in self.runs:
            self._audit_all_images(run, run.manifest.jobs())
        self._audit_joint_gains()
        for run in self.runs:
            for model_index, plan in run.planned_models():
                plan.finished = True
                run.store.save_plan(run.manifest, model_index, plan)

    def _complete_cheap_columns(self, run: Run) -> None:
        """Runs the cheap attacks on the first block, if there are expensive ones too, so that a table comes early."""
        cells = [cell for _, plan in run.planned_models() for row in plan.rows for cell in row.cells()]
        if any(cell.expensive for cell in cells):
            self.executor.complete(run, _job_groups(run, start=0)[0], self.monitor, cheap_only=True)

    def _complete_block(self, run: Run, start: int) -> None:
        """Attacks and audits the block of images that begins at index `start`, for every row."""
        for jobs in _job_groups(run, start):
            self.executor.complete(run, jobs, self.monitor)
            while audit.plan_block_rounds(run, jobs):
                self.executor.complete(run, jobs, self.monitor)
            # A model with a single block needn't wait for the others to get its verdicts.
            single_block = [job for job in jobs if run.manifest.models[job.model_index].n <= BLOCK]
            self._audit_all_images(run, single_block)

    def _audit_all_images(self, run: Run, jobs: Sequence[Job], also_rows: Collection[str] = ()) -> None:
        """Runs the audit's final rounds for the rows of `jobs`, until it asks for no more.

        The rows with the ids `also_rows` are audited even if this seed shows no gain for them over `none`.
        """
        while images := audit.plan_final_rounds(run, jobs, also_rows):
            say(f"Auditing {images:,} image(s) that have resisted so far, over all rows. --no-audit skips this.")
            self.executor.complete(run, jobs, self.monitor)

    def _audit_joint_gains(self) -> None:
        """Audits the gains that show only over several seeds or norms together, or over another baseline."""
        experiment = self.runs[0].experiment
        norms = {threat.norm for threat in experiment.threats}
        if len(self.runs) == 1 and len(norms) == 1 and experiment.baseline == BASELINE:
            return
        audited: set[str] = set()
        # Images that a baseline loses can make another row's gain significant.
        while unverified := summary.unverified(Outcome(self.runs).results()) - audited:
            audited |= unverified
            for run in self.runs:
                self._audit_all_images(run, run.manifest.jobs(), also_rows=unverified)


def _job_groups(run: Run, start: int) -> list[list[Job]]:
    """The jobs of the block that begins at index `start`, in the groups that are completed one after the other.

    Slow defences wait until the others are audited. So there is one group without them, and then one with all jobs.
    """
    jobs = [job for job in run.manifest.jobs() if job.start == start]
    slow = {(index, row.defense) for index, plan in run.planned_models() for row in plan.rows if row.traits.slow}
    if not slow:
        return [jobs]
    return [[job for job in jobs if (job.model_index, job.defense_index) not in slow], jobs]
