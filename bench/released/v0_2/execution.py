"""One seed's jobs and audit, as release 0.2 offered them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field

from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.running.budget import Budget
from bench.running.loaded_experiment import LoadedExperiment
from bench.running.local_run import TRACKING_SECONDS as TRACKING_SECONDS
from bench.running.local_run import LocalRun
from bench.running.seed_run import SeedRun
from bench.running.slurm_run import SlurmRun
from bench.store.manifest import Job
from bench.store.plan import ModelPlan


@dataclass
class Execution(LoadedExperiment):
    watch: Callable[[], AbstractContextManager[Callable[[], None]]]
    plans: list[ModelPlan | None] = field(default_factory=list)

    def run_on_slurm(self, dry_planner: Callable[[int], Planner], redo: Redo, detach: bool) -> None:
        def planner(model: int, dry: bool = True) -> Planner:
            return dry_planner(model)

        with self._through(SlurmRun(Budget(), detach)) as (run, seed):
            run.begin(seed, planner, redo, False)
            seed.plans = self.store.plans(self.manifest)
            if not detach:
                run.run([seed], lambda workers: None)

    def run_here(self, planner: Callable[[int], Planner], redo: Redo, tracking: bool) -> None:
        with self._through(LocalRun(Budget())) as (run, seed):
            run.begin(seed, planner, redo, tracking)
            run.run([seed], lambda workers: None)

    def audit(self, jobs: list[Job] | None = None, wanted: Collection[str] = ()) -> None:
        on_slurm = self.manifest.resources.executor == "slurm"
        with self._through(SlurmRun(Budget(), False) if on_slurm else LocalRun(Budget())) as (_, seed):
            seed.audit(jobs, wanted)

    def mark_finished(self) -> None:
        self._seed(LocalRun(Budget())).mark_finished()

    def _seed(self, run: LocalRun | SlurmRun) -> SeedRun:
        seed = SeedRun(self.store, self.manifest, self.runtime, self.plugins, self.subjects, run.execute)
        seed.plans = self.plans or seed.plans
        return seed

    @contextmanager
    def _through(self, run: LocalRun | SlurmRun) -> Iterator[tuple[LocalRun | SlurmRun, SeedRun]]:
        seed = self._seed(run)
        with closing(run), self.watch() as run.refresh:
            yield run, seed
        self.plans = seed.plans
