"""What a worker process does, on this machine or on a cluster."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bench.errors import InputError
from bench.experiment import imports
from bench.experiment.plugins import Plugins
from bench.machine import cuda, devices, streams
from bench.models.model_loader import ModelLoader
from bench.models.runtime import Runtime
from bench.planning.planner import Planner
from bench.reuse.redo import Redo
from bench.reuse.restorer import Restorer
from bench.running.job_runner import JobRunner
from bench.store.manifest import Job, Manifest
from bench.store.plan import ModelPlan
from bench.store.store import Store


class _Loaded(NamedTuple):
    store: Store
    manifest: Manifest
    runtime: Runtime
    plugins: Plugins
    subjects: ModelLoader


@dataclass(frozen=True)
class Worker:
    results: Path
    experiment_id: str
    device: str
    cores: int | None = None
    files: tuple[tuple[Path, bytes], ...] = ()
    """Users' files as the coordinator ran them, whatever has been edited since."""

    def prepare(self, model: int, redo: Redo = Redo()) -> None:
        with self._loaded() as (store, manifest, runtime, plugins, subjects), devices.arithmetic():
            subject = subjects.unchanged(model, manifest.models[model])
            Planner(store, manifest, model, subject, plugins, runtime).prepare(redo)

    def run(self, job: Job, plan: ModelPlan | None = None) -> None:
        """By the stored plan, unless one is given."""
        with self._loaded() as (store, manifest, runtime, plugins, subjects):
            if plan := plan or store.plan(manifest, job.model):
                JobRunner(store, manifest, plugins, Restorer(store, manifest, plugins, subjects, runtime)).run(
                    job, plan
                )

    @contextmanager
    def _loaded(self) -> Iterator[_Loaded]:
        with imports.frozen(dict(self.files), rerun=False), streams.stdout_to_stderr():
            yield _load(self)


@cache
def _load(worker: Worker) -> _Loaded:
    store = Store(worker.results)
    manifest = store.manifest(worker.experiment_id)
    if manifest is None:
        raise InputError(f"{worker.results} has no experiment {worker.experiment_id}. Is it on a shared file system?")
    experiment, device = manifest.experiment, devices.pick(worker.device)
    sys.path.append(experiment.folder)
    devices.keep_freed_memory()
    cuda.claim(device)
    runtime, plugins = (
        Runtime.of(experiment, manifest.resources, device, worker.cores or devices.cores()),
        Plugins(experiment),
    )
    _ = plugins.defenses, plugins.attacks  # before the model, as in the coordinator
    return _Loaded(store, manifest, runtime, plugins, ModelLoader(experiment, device))
