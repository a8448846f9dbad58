"""Follows a results folder to its new place.

MLflow stores the absolute path of an experiment's artifacts, and has no call to change it. So the runs are copied into
a new experiment, which takes over the name. The old one stays, under another name, for whatever a copy can't hold.
"""

import shutil
from pathlib import Path
from typing import Any

from bench.errors import say
from bench.export.mlflow import artifacts, runs
from bench.export.mlflow.runs import MlflowRun

_SUCCESSOR_TAG = "moved_to"
"""On an old experiment, the id of the one that took its place."""
_ORIGIN_TAG = "first_run_id"
"""On a copied run, the id that it had before any move."""


def follow(client: Any, experiment: Any, folder: Path) -> Any:
    """The MLflow experiment to log to: `experiment`, or a copy of it if the results folder has been moved or copied.

    Each step can be repeated, so the next call finishes a move that was cut short.

    Args:
        client: The client of our own database.
        experiment: The experiment that the user's settings name.
        folder: Where our folder of artifacts is now.
    """
    while successor := experiment.tags.get(_SUCCESSOR_TAG):  # MLFLOW_EXPERIMENT_ID may still name an old one
        experiment = client.get_experiment(successor)
    name = experiment.name
    unfinished = f"{name} (moving "
    if _has_moved(experiment, folder):
        client.rename_experiment(experiment.experiment_id, f"{unfinished}{experiment.experiment_id})")
        experiment = client.get_experiment(client.create_experiment(name, folder.as_uri()))
    for old in client.search_experiments(order_by=["creation_time"]):
        if old.name.startswith(unfinished):
            say("The results folder has moved, so MLflow's runs are being copied to point at its new place.")
            _copy_experiment(client, old, experiment.experiment_id, folder)
            client.set_experiment_tag(old.experiment_id, _SUCCESSOR_TAG, experiment.experiment_id)
            client.rename_experiment(old.experiment_id, f"{name} (before move {old.experiment_id})")
    return experiment


def _has_moved(experiment: Any, folder: Path) -> bool:
    """Whether an MLflow experiment looks for our folder of artifacts in another place than `folder`."""
    stored = artifacts.local_path(experiment.artifact_location)
    if stored is None or stored.name != artifacts.FOLDER:  # a place that the user chose
        return False
    return stored.resolve() != folder.resolve()


def _copy_experiment(client: Any, old: Any, new_id: str, folder: Path) -> None:
    """Copies the tags and all runs of the MLflow experiment `old` into a new one, whose artifacts are in `folder`."""
    for name, value in old.tags.items():
        if name != _SUCCESSOR_TAG:
            client.set_experiment_tag(new_id, name, value)
    copies = {run.data.tags.get(_ORIGIN_TAG): run for run in runs.search(client, new_id)}
    for run in runs.search(client, old.experiment_id):
        origin = run.data.tags.get(_ORIGIN_TAG, run.info.run_id)
        tags = run.data.tags | {_ORIGIN_TAG: origin}
        copy = copies.get(origin) or client.create_run(new_id, run.info.start_time, tags)
        old_place = run.info.artifact_uri.removeprefix(old.artifact_location).lstrip("/")
        _move_files(run, folder / old_place, artifacts.local_path(copy.info.artifact_uri))
        if not runs.is_deleted(copy):  # MLflow refuses to write to a deleted run, and that one is complete
            _copy_run(client, run, copy.info.run_id)


def _move_files(run: MlflowRun, source: Path, target: Path | None) -> None:
    """Hands the artifacts of an MLflow `run`, which are in `source`, to its copy's folder `target`."""
    if target is None or not source.is_dir():
        return
    if not artifacts.has_own_folder(run):
        from reports.render import page  # Matplotlib takes a second to import

        # Other runs need the user's files too. The report is made again.
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(*page.FILES), dirs_exist_ok=True)
    elif not target.exists():
        target.parent.mkdir(exist_ok=True)
        source.rename(target)


def _copy_run(client: Any, run: MlflowRun, copy_id: str) -> None:
    """Gives the copy of an MLflow `run` its metrics, parameters and status. A deleted run stays deleted."""
    from mlflow.entities import Param

    metrics = [point for name in run.data.metrics for point in client.get_metric_history(run.info.run_id, name)]
    params = [Param(name, value) for name, value in run.data.params.items()]
    client.log_batch(copy_id, metrics, params, synchronous=True)
    if run.info.status != "RUNNING":
        client.set_terminated(copy_id, run.info.status, run.info.end_time)
    if runs.is_deleted(run):
        client.delete_run(copy_id)
