"""The coordinator: experiment -> plan -> jobs -> store -> MLflow."""

import time
from pathlib import Path

import torch

from bench import devices, progress, status
from bench.config import Experiment, Resources
from bench.errors import say
from bench.executors import local, slurm
from bench.plan import Manifest
from bench.prepare import prepare
from bench.session import Session
from bench.store import Store
from bench.tracking import Tracker

PUBLISH_SECONDS = 120


def open_session(experiment: Experiment, resources: Resources, out: Path) -> Session:
    store = Store(out)
    if resources.executor == "slurm":
        slurm.require_cluster(store.root)
    # On a cluster the nodes pick their device; the login node only checks the input.
    device = torch.device("cpu") if resources.executor == "slurm" else devices.pick(resources.device)
    return Session(experiment, resources, store, device)


def run(session: Session, tracker: Tracker | None = None, detach: bool = False) -> Manifest:
    """Computes whatever the store lacks."""
    store, published = session.store, time.monotonic()

    def publish_finished_rows() -> None:
        nonlocal published
        if tracker and time.monotonic() - published > PUBLISH_SECONDS:
            tracker.attempt(manifest)
            published = time.monotonic()

    with devices.arithmetic():
        manifest = session.check_all()
        store.begin(manifest)
        if tracker:
            tracker.attempt()
        if session.resources.executor == "slurm":
            with progress.monitor(store, manifest, publish_finished_rows) as refresh:
                slurm.execute(session, manifest, detach, refresh)
            return manifest
        for model in range(len(manifest.models)):
            prepare(session, manifest, model)
        survey = status.survey(store, manifest)
        if survey.unfinished:
            workers = local.count_workers(session, survey)
            expected = status.duration(sum(survey.seconds_left.values()) / local.parallelism(session, workers))
            blocks, device = len(survey.unfinished), session.device.type
            say(f"{blocks} block(s) to run with {workers} worker(s) on {device}: expect about {expected}.")
            with progress.monitor(store, manifest, publish_finished_rows) as refresh:
                local.execute(session, manifest, survey.unfinished, workers, refresh)
    return manifest
