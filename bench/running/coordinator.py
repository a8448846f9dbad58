"""experiment -> plan -> jobs -> store -> MLflow."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch

from bench.errors import say
from bench.experiment.config import Experiment, Resources
from bench.experiment.plugins import Plugins
from bench.fitting.fitter import Fit
from bench.machine import cuda, devices
from bench.models.model_loader import ModelLoader
from bench.models.runtime import Runtime
from bench.planning import validation
from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.running.budget import Budget, OutOfTimeError
from bench.running.early_tables import EarlyTables
from bench.running.executors import slurm
from bench.running.job_runner import JobRunner
from bench.running.loaded_experiment import LoadedExperiment
from bench.running.local_run import LocalRun
from bench.running.seed_run import SeedRun
from bench.running.slurm_run import SlurmRun
from bench.store.manifest import Manifest
from bench.store.plan import ModelPlan
from bench.store.store import Store
from bench.views import selection
from bench.views.mlflow.tracker import Tracker
from reports.analysis import summary
from reports.rows import BASELINE, Row

PUBLISH_SECONDS = 120

Monitor = Callable[[Store, Manifest, Callable[[], None]], AbstractContextManager[Callable[[], None]]]
"""Given what to call when a job ends, it yields a function to call often."""


class Finished(NamedTuple):
    manifest: Manifest
    plans: list[ModelPlan | None]
    """This run's own. Another run of the same command, on a plugin that reads something else, may store others."""


@contextmanager
def _silently(store: Store, manifest: Manifest, on_job_done: Callable[[], None]) -> Iterator[Callable[[], None]]:
    yield on_job_done


def _publisher(tracker: Tracker | None, manifest: Manifest) -> Callable[[bool], None]:
    """Logs the table so far: at once if it is told to, and otherwise every few minutes."""
    published = time.monotonic()

    def publish(at_once: bool) -> None:
        nonlocal published
        if tracker and (at_once or time.monotonic() - published > PUBLISH_SECONDS):
            tracker.attempt(manifest)
            published = time.monotonic()

    return publish


def device_for(resources: Resources, store: Store) -> torch.device:
    """On a cluster the nodes pick their device; the login node only checks the input."""
    if resources.executor == "slurm":
        slurm.require_cluster(store.root)
        return torch.device("cpu")
    return devices.pick(resources.device)


@dataclass
class Coordinator:
    experiment: Experiment
    resources: Resources
    store: Store
    runtime: Runtime
    plugins: Plugins
    subjects: ModelLoader
    command: list[str] = field(default_factory=list)
    _fits: dict[str, Fit] = field(default_factory=dict)
    started: float = field(default_factory=time.time)
    """The budget counts from here."""
    out_of_time: bool = False

    @classmethod
    def of(cls, experiment: Experiment, resources: Resources, store: Store) -> "Coordinator":
        runtime = Runtime.of(experiment, resources, device_for(resources, store), devices.cores())
        return cls(experiment, resources, store, runtime, Plugins(experiment), ModelLoader(experiment, runtime.device))

    def check(self) -> Manifest:
        cuda.claim(self.runtime.device)
        with devices.arithmetic():
            self.experiment = self.plugins.add_controls()
            return validation.check_all(self.experiment, self.resources, self.runtime, self.plugins, self.subjects)

    def planner(self, manifest: Manifest, model: int, dry: bool = False) -> Planner:
        subject = self.subjects.unchanged(model, manifest.models[model])
        return Planner(self.store, manifest, model, subject, self.plugins, self._runtime_of(manifest), dry, self._fits)

    def job_runner(self, manifest: Manifest) -> JobRunner:
        return LoadedExperiment(self.store, manifest, self.runtime, self.plugins, self.subjects).job_runner()

    def run(
        self, tracker: Tracker | None = None, monitor: Monitor = _silently, redo: Redo = Redo(), detach: bool = False
    ) -> Finished:
        """For an experiment with one seed."""
        return self.run_seeds(tracker, monitor, redo, detach)[0]

    def run_seeds(
        self, tracker: Tracker | None = None, monitor: Monitor = _silently, redo: Redo = Redo(), detach: bool = False
    ) -> list[Finished]:
        """Computes whatever the store lacks, as far as the budget goes."""
        manifests = self.store.with_other_seeds(self.check().model_copy(update={"command": self.command}))
        budget, self.out_of_time = Budget(self.started + (self.resources.budget or math.inf)), False
        self._fits.clear()
        for manifest in manifests:
            self.store.begin(manifest)
        if tracker:
            tracker.attempt()
        run = SlurmRun(budget, detach) if self.resources.executor == "slurm" else LocalRun(budget)
        seeds = [
            SeedRun(self.store, each, self._runtime_of(each), self.plugins, self.subjects, run.execute)
            for each in manifests
        ]
        publish, tables = _publisher(tracker, manifests[0]), EarlyTables(self.store, manifests)

        def show_progress(workers: int) -> None:
            publish(tables.update([seed.plans for seed in seeds], workers))

        try:
            with devices.arithmetic(), closing(run):
                for place, seed in enumerate(seeds):
                    if len(seeds) > 1:
                        say(f"Seed {seed.manifest.experiment.seed}, {place + 1} of {len(seeds)}.")
                    again = redo.after_first_seed if place else redo
                    run.begin(seed, partial(self.planner, seed.manifest), again, bool(tracker))
                if not detach:
                    with monitor(self.store, manifests[0], partial(publish, False)) as run.refresh:
                        run.run(seeds, show_progress)
                        self._audit_joint_gains(seeds)
                    for seed in seeds:
                        seed.mark_finished()
        except OutOfTimeError:
            self.out_of_time = True
        return [Finished(seed.manifest, seed.plans) for seed in seeds]

    def rows(self, seeds: Sequence[Finished | SeedRun]) -> list[Row]:
        manifests, plans = [seed.manifest for seed in seeds], [seed.plans for seed in seeds]
        return selection.load(self.store, [manifests], plans=plans, so_far=self.out_of_time)

    def _runtime_of(self, manifest: Manifest) -> Runtime:
        return replace(self.runtime, seed=manifest.experiment.seed)

    def _audit_joint_gains(self, seeds: list[SeedRun]) -> None:
        """Those that no comparison with `none`, under one seed and in one norm, has led the audit to."""
        norms = {threat.norm for threat in self.experiment.threats}
        if len(seeds) == len(norms) == 1 and self.experiment.baseline == BASELINE:
            return
        audited: set[str] = set()
        # Images that a baseline loses can make another row's gain significant.
        while wanted := summary.unverified(self.rows(seeds)) - audited:
            audited |= wanted
            for seed in seeds:
                seed.audit(wanted=wanted)
