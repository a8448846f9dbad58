"""What a worker process does, on this machine or on a cluster."""

import contextlib
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from bench import devices
from bench.errors import InputError
from bench.jobs import run_job
from bench.plan import Job, Manifest
from bench.prepare import prepare
from bench.session import Session
from bench.store import Store


@dataclass(frozen=True)
class Worker:
    results: Path
    experiment_id: str
    device: str
    cores: int | None = None

    def prepare(self, model: int) -> None:
        session, manifest = _resume(self)
        with devices.arithmetic():
            prepare(session, manifest, model)

    def run(self, job: Job) -> None:
        # Standard output is for results, whatever a plugin prints.
        with contextlib.redirect_stdout(sys.stderr):
            run_job(*_resume(self), job)


@cache
def _resume(worker: Worker) -> tuple[Session, Manifest]:
    store = Store(worker.results)
    manifest = store.manifest(worker.experiment_id)
    if manifest is None:
        raise InputError(f"{worker.results} has no experiment {worker.experiment_id}. Is it on a shared file system?")
    sys.path.append(manifest.experiment.folder)
    devices.keep_freed_memory()
    session = Session.resume(store, manifest, worker.device, worker.cores or devices.cores())
    if session.device.type == "cuda":
        torch.cuda.set_device(session.device)  # so that a plugin's bare "cuda" is this worker's GPU
    return session, manifest
