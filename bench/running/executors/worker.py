"""What a worker process does, on this machine or on a cluster."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.errors import InputError
from bench.experiment import imports
from bench.machine import cuda, devices, streams
from bench.planning import audit_rounds
from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.running.loaded_experiment import LoadedExperiment, load_experiment
from bench.store.cell_folder import Span
from bench.store.manifest import Job, Manifest
from bench.store.plan import ModelPlan
from bench.store.store import Store
from bench.views.status import unfinished_cells


@dataclass(frozen=True)
class Worker:
    results: Path
    experiment_id: str
    device: str
    cores: int | None = None
    files: tuple[tuple[Path, bytes], ...] = ()
    """Users' files as the coordinator ran them, whatever has been edited since."""

    def manifest(self, store: Store) -> Manifest:
        manifest = store.manifest(self.experiment_id)
        if manifest is None:
            raise InputError(f"{self.results} has no experiment {self.experiment_id}. Is it on a shared file system?")
        return manifest

    def prepare(self, model: int, redo: Redo = Redo()) -> None:
        with self._loaded() as loaded, devices.arithmetic():
            subject = loaded.subjects.unchanged(model, loaded.manifest.models[model])
            Planner(loaded.store, loaded.manifest, model, subject, loaded.plugins, loaded.runtime).prepare(redo)

    def run(
        self,
        job: Job,
        plan: ModelPlan | None = None,
        cheap_only: bool = False,
        deadline: float = math.inf,
        seed: int | None = None,
    ) -> None:
        """By the stored plan, unless one is given. `seed` is another of the same command's."""
        with self._loaded() as first:
            loaded = first if seed is None else first.for_seed(seed)
            if plan := plan or loaded.store.plan(loaded.manifest, job.model):
                loaded.job_runner().run(job, plan, cheap_only=cheap_only, deadline=deadline)

    def audit(self, model: int, block: Span, deadline: float = math.inf) -> None:
        """On a cluster, whoever finishes a model's block audits it, so that no round waits in the queue."""
        with self._loaded() as loaded:
            jobs = [job for job in loaded.manifest.jobs() if (job.model, job.span) == (model, block)]
            while plan := _plan_with_rounds_to_run(loaded, jobs):
                for job in jobs:
                    if time.time() > deadline:
                        return
                    loaded.job_runner().run(job, plan, deadline=deadline)

    @contextmanager
    def _loaded(self) -> Iterator[LoadedExperiment]:
        with imports.frozen(dict(self.files), rerun=False), streams.stdout_to_stderr():
            yield _load(self)


def _plan_with_rounds_to_run(loaded: LoadedExperiment, jobs: list[Job]) -> ModelPlan | None:
    """`jobs` are one block of one model. None while the named attacks are unfinished, and once the audit is done."""
    store, manifest, model = loaded.store, loaded.manifest, jobs[0].model
    with store.lock(f"plan-{manifest.id}-{model}"):
        plan = store.plan(manifest, model)
        if plan is None or not audit_rounds.goes_by_blocks(manifest, model):
            return None
        early = plan.without_final_audit()
        if todo := [
            each for job in jobs for each in unfinished_cells(store, early, job, store.failures(manifest, job))
        ]:
            return early if all(row.round_of(cell) for row, cell in todo) else None
        if not audit_rounds.pursue_block(store, manifest, model, plan, loaded.plugins, jobs[0].span, range(len(jobs))):
            return None
        store.save_plan(manifest, model, plan)
        return plan.without_final_audit()


@cache
def _load(worker: Worker) -> LoadedExperiment:
    store = Store(worker.results)
    manifest = worker.manifest(store)
    device = devices.pick(worker.device)
    sys.path.append(manifest.experiment.folder)
    devices.keep_freed_memory()
    cuda.claim(device)
    loaded = load_experiment(store, manifest, device, worker.cores or devices.cores())
    _ = loaded.plugins.defenses, loaded.plugins.attacks  # before the model, as in the coordinator
    return loaded
