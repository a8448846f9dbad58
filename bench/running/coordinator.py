"""experiment -> plan -> jobs -> store -> MLflow."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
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
from bench.running.execution import Execution
from bench.running.executors import slurm
from bench.running.job_runner import JobRunner
from bench.running.loaded_experiment import LoadedExperiment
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

    @classmethod
    def of(cls, experiment: Experiment, resources: Resources, store: Store) -> "Coordinator":
        runtime = Runtime.of(experiment, resources, device_for(resources, store), devices.cores())
        return cls(experiment, resources, store, runtime, Plugins(experiment), ModelLoader(experiment, runtime.device))

    def check(self) -> Manifest:
        cuda.claim(self.runtime.device)
        with devices.arithmetic():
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
        """Computes whatever the store lacks, a seed at a time."""
        first, published = self.check().model_copy(update={"command": self.command}), time.monotonic()
        manifests = self.store.with_other_seeds(first)

        def publish_finished_rows() -> None:
            nonlocal published
            if tracker and time.monotonic() - published > PUBLISH_SECONDS:
                tracker.attempt(first)
                published = time.monotonic()

        self._fits.clear()
        for manifest in manifests:
            self.store.begin(manifest)
        if tracker:
            tracker.attempt()
        seeds = []
        with devices.arithmetic():
            for place, manifest in enumerate(manifests):
                if len(manifests) > 1:
                    say(f"Seed {manifest.experiment.seed}, {place + 1} of {len(manifests)}. Each has its own forecast.")
                runtime, again = self._runtime_of(manifest), redo.after_first_seed if place else redo
                watch = partial(monitor, self.store, manifest, publish_finished_rows)
                seeds.append(seed := Execution(self.store, manifest, runtime, self.plugins, self.subjects, watch))
                if self.resources.executor == "slurm":
                    seed.run_on_slurm(partial(self.planner, manifest, dry=True), again, detach)
                else:
                    seed.run_here(partial(self.planner, manifest), again, bool(tracker))
            if not detach:
                self._audit_joint_gains(seeds)
                for seed in seeds:
                    seed.mark_finished()
        return [Finished(seed.manifest, seed.plans) for seed in seeds]

    def rows(self, seeds: Sequence[Finished | Execution]) -> list[Row]:
        return selection.load(self.store, [[seed.manifest for seed in seeds]], plans=[seed.plans for seed in seeds])

    def _runtime_of(self, manifest: Manifest) -> Runtime:
        return replace(self.runtime, seed=manifest.experiment.seed)

    def _audit_joint_gains(self, seeds: list[Execution]) -> None:
        """Those that no seed's own comparison with `none` has led the audit to."""
        if len(seeds) == 1 and self.experiment.baseline == BASELINE:
            return
        audited: set[str] = set()
        # Images that a baseline loses can make another row's gain significant.
        while wanted := summary.unverified(self.rows(seeds)) - audited:
            audited |= wanted
            for seed in seeds:
                seed.audit(wanted=wanted)
