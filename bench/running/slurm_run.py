"""Works through a command's seeds on Slurm. The jobs come in breadth-first order, and audit the blocks themselves."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.running.budget import Budget, OutOfTimeError
from bench.running.executors import slurm
from bench.running.seed_run import SeedRun
from bench.store.manifest import Job
from bench.views import status

LOOK_SECONDS = 30


@dataclass
class SlurmRun:
    budget: Budget
    detach: bool
    refresh: Callable[[], None] = lambda: None
    _first_rounds: list[Callable[[bool, Callable[[], None]], None]] = field(default_factory=list)
    _takes_turns: bool = False

    def begin(self, seed: SeedRun, planner: Callable[..., Planner], redo: Redo, tracking: bool) -> None:
        dry, deadline = partial(planner, dry=True), self.budget.deadline
        self._first_rounds.append(partial(slurm.execute, seed.store, seed.manifest, dry, redo, deadline=deadline))
        # Seeds share the queue from the start, unless the others must wait for `--redo` to take effect.
        self._takes_turns |= bool(redo) or not seed.manifest.siblings
        if self.detach or not self._takes_turns:
            self._first_rounds[-1](True, self.refresh)

    def run(self, seeds: list[SeedRun], after_each: Callable[[int], None]) -> None:
        """`after_each` is told the number of workers, whenever the table so far may have grown."""
        looked = time.monotonic()

        def look() -> None:
            nonlocal looked
            self.refresh()
            if time.monotonic() - looked > LOOK_SECONDS:
                running = sum(_reread(seed).counts()["running"] for seed in seeds)
                after_each(max(1, running))
                looked = time.monotonic()

        for first_round in self._first_rounds:
            first_round(False, look)
        for survey in [_reread(seed) for seed in seeds]:
            self._require_time(survey)
        for seed in seeds:
            seed.audit_blocks(seed.manifest.jobs())  # where a job ended before it could
            seed.audit()

    def execute(self, seed: SeedRun, jobs: list[Job], cheap_only: bool) -> None:
        slurm.execute(seed.store, seed.manifest, None, Redo(), False, self.refresh, self.budget.deadline)
        self._require_time(_reread(seed))

    def close(self) -> None:
        """The jobs outlive this process."""

    def _require_time(self, survey: status.Progress) -> None:
        if survey.unfinished and time.time() > self.budget.deadline:
            raise OutOfTimeError


def _reread(seed: SeedRun) -> status.Progress:
    """The cluster's jobs make the plans, and add to them."""
    seed.plans = seed.store.plans(seed.manifest)
    return status.survey(seed.store, seed.manifest, seed.plans)
