"""Works through a command's seeds on this machine, breadth first: each block for every row before the next block."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from bench.errors import say
from bench.measuring.accuracy import forecast
from bench.planning import time_estimate
from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.running.budget import Budget, OutOfTimeError
from bench.running.executors import local
from bench.running.seed_run import SeedRun
from bench.store.manifest import BLOCK, Job
from bench.views import status

# Drawing the report, and logging it to MLflow.
TRACKING_SECONDS = 5


@dataclass
class LocalRun:
    budget: Budget
    refresh: Callable[[], None] = lambda: None
    _pool: local.Pool | None = field(default=None, init=False)

    def begin(self, seed: SeedRun, planner: Callable[[int], Planner], redo: Redo, tracking: bool) -> None:
        for model, stored in enumerate(seed.store.plans(seed.manifest)):
            self.budget.require_time()
            seed.plans[model] = planner(model).prepare(redo)
            self.budget.has_progressed |= stored is None or not stored.baseline.is_planned
        _announce(seed, tracking)

    def run(self, seeds: list[SeedRun], after_each: Callable[[int], None]) -> None:
        """`after_each` is told the number of workers, whenever the table so far has grown."""
        for seed in seeds:
            seed.run_cheap_columns()
        after_each(self._workers)
        for start in range(0, max(facts.n for facts in seeds[0].manifest.models), BLOCK):
            for seed in seeds:
                seed.run_block(start)
            after_each(self._workers)
        for seed in seeds:
            seed.audit()

    def execute(self, seed: SeedRun, jobs: list[Job], cheap_only: bool) -> None:
        survey = status.survey(seed.store, seed.manifest, seed.plans)
        work = [each for each in _assignments(seed, survey.only(jobs).unfinished, cheap_only) if _has_work(seed, each)]
        if not work:
            return
        self._require_time()
        if self._pool is None and (workers := _count_workers(seed, survey)) > 1:
            seed.subjects.release()
            self._pool = local.Pool(seed.store, seed.manifest, seed.runtime, workers, self.budget)
        if self._pool:
            last = max(job.start for job in jobs)
            # Until the first table is there, workers that it has use for stay free for it.
            looks_ahead = not cheap_only and (last > 0 or len(jobs) < self._workers)
            later = [job for job in survey.unfinished if looks_ahead and job.start > last]
            work = self._pool.run(work, self.refresh, _assignments(seed, later, False))
        runner = seed.job_runner()
        for each in work:
            self._require_time()
            runner.run(each.job, each.plan, self.refresh, each.cheap_only, self.budget.deadline)
            self.budget.has_progressed = True
        if self.budget.is_spent and status.survey(seed.store, seed.manifest, seed.plans).only(jobs).unfinished:
            self._require_time()

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    @property
    def _workers(self) -> int:
        return len(self._pool.slots) if self._pool else 1

    def _require_time(self) -> None:
        if self.budget.is_spent:
            if self._pool:
                self._pool.finish()
            raise OutOfTimeError


def _announce(seed: SeedRun, tracking: bool) -> None:
    """The forecast for one seed."""
    manifest, survey = seed.manifest, status.survey(seed.store, seed.manifest, seed.plans)
    if not survey.unfinished:
        return
    workers = _count_workers(seed, survey)
    expected = partial(local.expected_seconds, manifest.resources, seed.runtime, workers=workers)
    audit = forecast.makespan(sorted(time_estimate.audit_ahead(manifest, seed.plans), reverse=True), workers)
    seconds = expected(survey) + audit + (TRACKING_SECONDS if tracking else 0)
    text = f"{len(survey.unfinished)} block(s) to run with {workers} worker(s) on {seed.runtime.device.type}: "
    text += f"expect about {status.duration(seconds)}."
    if audit > 0.1 * seconds:
        text += f" Of that, {status.duration(audit)} is a guess for the audit, which depends on the images won."
    first, most = survey.only(seed.stages(0)[-1]), max(facts.n for facts in manifest.models)
    if first.unfinished and most > BLOCK:
        soon = status.duration(expected(first) + audit * BLOCK / most)
        text += f" A first whole table, on {BLOCK} images, takes about {soon}."
    text += time_estimate.guessed_shares(manifest, seed.plans, survey.unfinished)
    say(text + time_estimate.caveats(seed.plugins))
    if advice := time_estimate.quicker_command(manifest, seed.plans, seed.plugins, seconds):
        say(advice)


def _count_workers(seed: SeedRun, survey: status.Progress) -> int:
    if seed.subjects.in_memory_only:  # it can't be sent to another process
        return 1
    large_images = any(facts.large_images for facts in seed.manifest.models)
    return local.count_workers(seed.manifest.resources, seed.runtime, survey, large_images)


def _assignments(seed: SeedRun, jobs: list[Job], cheap_only: bool) -> list[local.Assignment]:
    return [local.Assignment(seed.manifest, job, plan, cheap_only) for job in jobs if (plan := seed.plans[job.model])]


def _has_work(seed: SeedRun, each: local.Assignment) -> bool:
    failures = seed.store.failures(seed.manifest, each.job)
    return bool(status.unfinished_cells(seed.store, each.plan, each.job, failures, cheap_only=each.cheap_only))
