"""What a worker process does, on this machine or on a cluster."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.errors import InputError
from bench.experiment import imports
from bench.machine import cuda, devices, streams
from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.running.loaded_experiment import LoadedExperiment, load_experiment
from bench.store.manifest import Job
from bench.store.plan import ModelPlan
from bench.store.store import Store


@dataclass(frozen=True)
class Worker:
    results: Path
    experiment_id: str
    device: str
    cores: int | None = None
    files: tuple[tuple[Path, bytes], ...] = ()
    """Users' files as the coordinator ran them, whatever has been edited since."""

    def prepare(self, model: int, redo: Redo = Redo()) -> None:
        with self._loaded() as loaded, devices.arithmetic():
            subject = loaded.subjects.unchanged(model, loaded.manifest.models[model])
            Planner(loaded.store, loaded.manifest, model, subject, loaded.plugins, loaded.runtime).prepare(redo)

    def run(self, job: Job, plan: ModelPlan | None = None) -> None:
        """By the stored plan, unless one is given."""
        with self._loaded() as loaded:
            if plan := plan or loaded.store.plan(loaded.manifest, job.model):
                loaded.job_runner().run(job, plan)

    @contextmanager
    def _loaded(self) -> Iterator[LoadedExperiment]:
        with imports.frozen(dict(self.files), rerun=False), streams.stdout_to_stderr():
            yield _load(self)


@cache
def _load(worker: Worker) -> LoadedExperiment:
    store = Store(worker.results)
    manifest = store.manifest(worker.experiment_id)
    if manifest is None:
        raise InputError(f"{worker.results} has no experiment {worker.experiment_id}. Is it on a shared file system?")
    device = devices.pick(worker.device)
    sys.path.append(manifest.experiment.folder)
    devices.keep_freed_memory()
    cuda.claim(device)
    loaded = load_experiment(store, manifest, device, worker.cores or devices.cores())
    _ = loaded.plugins.defenses, loaded.plugins.attacks  # before the model, as in the coordinator
    return loaded
