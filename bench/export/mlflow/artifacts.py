"""Attaches an experiment's report to its MLflow runs, without storing a copy for every run."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from bench.export.mlflow.runs import MlflowRun
from bench.results import report_folder

FOLDER = "mlflow-artifacts"
"""The folder beside our database that holds the runs' files."""
_HOLDER_TAG = "report_in_run"
"""On a run that has no copy of the report, the id of the run that has one."""
_LATEX_PREVIEW = "table.tex.txt"
_LAST_WRITTEN = {"report.html", _LATEX_PREVIEW}


def is_attached(client: Any, runs: list[MlflowRun], command_id: str) -> bool:
    """Whether the MLflow runs of one `run` command still have its report, which a user may have deleted."""
    holders, others = _split(runs)
    if any(run.data.tags.get(_HOLDER_TAG) != holders[0].info.run_id for run in others):
        return False
    if any(_HOLDER_TAG in run.data.tags for run in holders):
        return False
    if folders := _local_folders(holders, command_id):
        return all((folder / name).exists() for folder in folders for name in _LAST_WRITTEN)
    # A server is asked about one run only, as each question is a request.
    return {file.path for file in client.list_artifacts(holders[0].info.run_id)} >= _LAST_WRITTEN


def attach(client: Any, runs: list[MlflowRun], command_id: str, files: dict[str, bytes]) -> None:
    """Gives the MLflow runs of one `run` command the `files` of its report, or else a tag that says where those are."""
    files = files | {_LATEX_PREVIEW: files["table.tex"]}  # MLflow previews no file that ends in .tex
    holders, others = _split(runs)
    if folders := _local_folders(holders, command_id):
        _write_once(files, folders)
    else:
        with tempfile.TemporaryDirectory() as folder:
            report_folder.write(files, Path(folder))
            for run in holders:
                client.log_artifacts(run.info.run_id, folder)
    for run in holders:
        if _HOLDER_TAG in run.data.tags:
            client.delete_tag(run.info.run_id, _HOLDER_TAG)
    for run in others:
        client.set_tag(run.info.run_id, _HOLDER_TAG, holders[0].info.run_id, synchronous=True)


def local_path(uri: str) -> Path | None:
    """The folder that an MLflow artifact URI names. None if the artifacts are on a server or in a cloud."""
    address = urlsplit(uri)
    return Path(url2pathname(address.path)) if address.scheme in ("", "file") else None


def has_own_folder(run: MlflowRun) -> bool:
    """Whether an MLflow run's folder of artifacts is its alone. Releases up to 0.3 gave a command's runs one folder."""
    return run.info.run_id in run.info.artifact_uri


def _split(runs: list[MlflowRun], max_copies: int = 40) -> tuple[list[MlflowRun], list[MlflowRun]]:
    """The MLflow runs that hold the report, and the others. Of more than `max_copies` runs, only the first holds it.

    A report grows with its rows, so a copy for each would take room by the square of their number.
    """
    holder_count = len(runs) if len(runs) <= max_copies else 1
    return runs[:holder_count], runs[holder_count:]


def _local_folders(runs: list[MlflowRun], command_id: str) -> list[Path]:
    """The distinct folders in which MLflow runs show the report of `command_id`. Empty if they aren't local."""
    folders = []
    for run in runs:
        folder = local_path(run.info.artifact_uri)
        if folder is None:
            return []
        # A folder that another command's runs share keeps that command's report.
        is_ours = has_own_folder(run) or folder.name == command_id
        folders.append(folder if is_ours else folder / command_id)
    return list(dict.fromkeys(folders))


def _write_once(files: dict[str, bytes], folders: list[Path]) -> None:
    """Puts a report's files in each of the local `folders`, as hard links to one copy where the disk has those."""
    first, *others = folders
    report_folder.write(files, first)
    for folder in others:
        folder.mkdir(parents=True, exist_ok=True)
        for name in files:
            (folder / name).unlink(missing_ok=True)  # writing into it would change other runs' files too
            try:
                os.link(first / name, folder / name)
            except OSError:
                shutil.copyfile(first / name, folder / name)
