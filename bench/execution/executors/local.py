"""Runs jobs on this machine: in this process, or in a pool of workers where the work is worth it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from bench.errors import say
from bench.execution import tasks, time_estimate
from bench.execution.budget import Budget, OutOfTimeError
from bench.execution.executors.pool import Assignment, Pool, gpu_names
from bench.execution.planning import forecast
from bench.execution.planning.planner import Planner
from bench.execution.progress import Monitor
from bench.execution.run import Run
from bench.fitting.fitter import Fit
from bench.store import status
from bench.store.manifest import Job
from bench.store.redo import Redo

# Less work than this isn't worth starting processes for.
MIN_POOL_SECONDS = 15


@dataclass
class LocalExecutor:
    """The executor for one machine."""

    budget: Budget
    is_tracked: bool = False
    """Whether the command will also draw the report and log it to MLflow, which the forecast allows for."""
    _pool: Pool | None = field(default=None, init=False)

    def begin(self, runs: Sequence[Run], redo: Redo) -> None:
        """Fits each model's defences under each seed, in this process, and chooses the attacks that they need.

        It then prints how long each seed should take. `redo` names what to measure again, whatever is stored.
        """
        # A fit that draws no random number is made once, and shared between the seeds.
        shared_fits: dict[str, Fit] = {}
        for seed_index, run in enumerate(runs):
            if len(runs) > 1:
                say(f"Seed {run.experiment.seed}, {seed_index + 1} of {len(runs)}.")
            for model_index, stored in enumerate(run.store.plans(run.manifest)):
                self.budget.require_time()
                planner = Planner(run, model_index, shared_fits=shared_fits)
                # The new cache keys that `redo` makes under the first seed serve all, so the rest redo only timings.
                run.plans[model_index] = planner.prepare(redo.after_first_seed if seed_index else redo)
                # `--budget` stops a command only once it has progressed. Here only a new plan counts, or a short
                # budget would stop every rerun here.
                if stored is None or not stored.baseline.is_planned:
                    self.budget.has_progressed = True
            self._announce(run)

    def complete(self, run: Run, jobs: Sequence[Job], monitor: Monitor, cheap_only: bool = False) -> None:
        """Runs what is left of `jobs`, each up to 500 images of one model under one defence.

        It starts worker processes if the work is worth it, and otherwise uses this one. `cheap_only` leaves the
        expensive attacks for later. Raises `OutOfTimeError` if `--budget` runs out first.
        """
        progress = status.read_progress(run.store, run.manifest, run.plans)
        work = _assignments(run, progress.only(jobs).unfinished, cheap_only)
        work = [assignment for assignment in work if assignment.has_work(run.store)]
        if not work:
            return
        self._require_time()
        if self._pool is None and (workers := count_workers(run, progress)) > 1:
            run.loader.release()  # frees this process's models, as the workers load their own
            self._pool = Pool(run, workers, self.budget)
            monitor.workers = workers
        if self._pool:
            # Idle workers may start on later images, but not while the first 500 could still use them all, as those
            # give the user an early table.
            block_start = max(job.start for job in jobs)
            may_look_ahead = not cheap_only and (block_start > 0 or len(jobs) < monitor.workers)
            later = [job for job in progress.unfinished if may_look_ahead and job.start > block_start]
            work = self._pool.run(work, monitor.refresh, later=_assignments(run, later))
        # With no pool this is all the work. With one, it is what the workers couldn't take.
        for assignment in work:
            self._require_time()
            tasks.run_job(
                run,
                assignment.job,
                assignment.plan,
                cheap_only=cheap_only,
                deadline=self.budget.deadline,
                after_each_cell=monitor.refresh,
            )
            self.budget.has_progressed = True
        # The last job may have stopped halfway at the deadline, which must raise too.
        if self.budget.is_spent and status.read_progress(run.store, run.manifest, run.plans).only(jobs).unfinished:
            self._require_time()

    def close(self) -> None:
        """Kills the worker processes, if any were started, so that none outlives the command."""
        if self._pool:
            self._pool.close()

    def _require_time(self) -> None:
        """If `--budget` has run out, waits for the workers to store their work, and raises `OutOfTimeError`."""
        if self.budget.is_spent:
            if self._pool:
                self._pool.finish()
            raise OutOfTimeError

    def _announce(self, run: Run, tracking_seconds: float = 5) -> None:
        """Prints how long one seed's unfinished work will take, if it has any.

        `tracking_seconds` is added for drawing the report and logging it to MLflow, where the command does that.
        """
        progress = status.read_progress(run.store, run.manifest, run.plans)
        if progress.unfinished:
            workers = count_workers(run, progress)
            seconds_for = partial(expected_seconds, run, workers)
            time_estimate.announce(run, progress, workers, seconds_for, tracking_seconds if self.is_tracked else 0)


def count_workers(run: Run, progress: status.Progress) -> int:
    """How many processes should share the unfinished jobs: `--workers`, or else one for each GPU or core.

    Without `--workers`, a few seconds of work get just one, as starting more would take longer than it saves.
    """
    if run.loader.in_memory_only:  # such a model can't be sent to another process
        return 1
    runtime = run.runtime
    is_worthwhile = sum(progress.seconds_left.values()) >= MIN_POOL_SECONDS
    default = (len(gpu_names(run)) or runtime.cores) if is_worthwhile else 1
    if runtime.device.type == "cpu" and any(facts.large_images for facts in run.manifest.models):
        # On images as large as ImageNet's each worker would take gigabytes, and one keeps `threads` cores busy.
        default = min(default, math.ceil(runtime.cores / runtime.threads))
    return max(1, min(run.manifest.resources.workers or default, len(progress.unfinished)))


def expected_seconds(
    run: Run, workers: int, progress: status.Progress, thread_gain: float = 0.3, start_seconds: float = 5
) -> float:
    """The wall-clock time that `workers` processes need for the jobs that are left, for the printed forecast.

    Args:
        run: The experiment.
        workers: The number of processes. Those beyond the number of GPUs or cores only take turns.
        progress: The jobs, with their forecasts.
        thread_gain: The speed that each further thread adds to a worker, as a share of one core's. It is low because
            an attack's own arithmetic and its small batches use only one thread.
        start_seconds: The time that it takes to start the workers.
    """
    # The jobs are shared out longest first, among the workers that can really run at once.
    side_by_side = min(workers, len(gpu_names(run)) or run.runtime.cores)
    longest_first = sorted(progress.seconds_left.values(), reverse=True)
    # The threads that one worker runs on its share of the cores. With a GPU that is one.
    threads = replace(run.runtime, cores=max(1, run.runtime.cores // workers)).threads
    seconds = forecast.makespan(longest_first, side_by_side) / (1 + thread_gain * (threads - 1))
    return seconds + start_seconds if workers > 1 else seconds


def _assignments(run: Run, jobs: Sequence[Job], cheap_only: bool = False) -> list[Assignment]:
    """Pairs each job (one defence on up to 500 images) with the settings and plan of attacks that a worker needs.

    Jobs whose model has no plan yet are left out. `cheap_only` tells the worker to leave expensive attacks for later.
    """
    return [Assignment(run.manifest, job, plan, cheap_only) for job in jobs if (plan := run.plans[job.model_index])]
