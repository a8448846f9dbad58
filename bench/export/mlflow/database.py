"""The database behind MLflow: making our SQLite file safely, noticing damage, and saying where the artifacts are."""

import contextlib
import sqlite3
import uuid
from collections.abc import Iterable
from pathlib import Path

from bench.errors import say

ARTIFACTS = "mlflow-artifacts"
"""The folder beside our database that holds the runs' files."""
_BUSY_SECONDS = 30
"""How long to wait while another process has an SQLite file locked."""


def is_database(uri: str) -> bool:
    """Whether an MLflow tracking URI names a database, with or without a driver, rather than a server or a folder.

    A database can't hold the runs' files, so we must then say where those go.
    """
    scheme, _, _ = uri.partition(":")
    dialect, _, _driver = scheme.partition("+")
    return dialect in ("sqlite", "postgresql", "mysql", "mssql")


def require_reachable(uri: str) -> None:
    """Raises at once if MLflow's database at `uri` refuses us. MLflow would retry even a wrong password for 100 s."""
    from sqlalchemy import NullPool, create_engine

    create_engine(uri, poolclass=NullPool).connect().close()


def uri_of(file: Path) -> str:
    """The MLflow tracking URI of an SQLite file, with % and ? escaped, as they have a meaning in a URI."""
    return "sqlite:///" + str(file).replace("%", "%25").replace("?", "%3F")


def create(file: Path) -> None:
    """Makes an SQLite file with MLflow's empty tables, unless it exists.

    It is built under another name, since a kill while MLflow builds its tables would leave them unusable.
    """
    if file.exists():
        return
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import create_engine

    file.parent.mkdir(parents=True, exist_ok=True)
    for leftover in file.parent.glob(".mlflow-*"):  # from a process that was killed here
        leftover.unlink()
    scratch = file.with_name(f".mlflow-{uuid.uuid4().hex}.db")
    engine = create_engine(uri_of(scratch))
    _initialize_tables(engine)
    engine.dispose()
    scratch.replace(file)


def follow_move(file: Path, experiment: str, artifacts_uri: str) -> None:
    """Points an MLflow experiment and its runs at their files' new place, if the results folder has been moved.

    MLflow stores absolute paths, which would now lead nowhere, and has no call to change them.

    Args:
        file: Our SQLite file.
        experiment: The name of the MLflow experiment.
        artifacts_uri: Where our folder of the runs' files, named `ARTIFACTS`, is now.
    """
    find_moved = (
        "SELECT experiment_id, artifact_location FROM experiments WHERE name = ? AND artifact_location != ?"
        f" AND artifact_location LIKE '%/{ARTIFACTS}'"  # any other place is a user's own choice
    )
    move_runs = "UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?) WHERE experiment_id = ?"
    move_experiment = "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?"
    with contextlib.closing(sqlite3.connect(file, timeout=_BUSY_SECONDS)) as connection, connection:
        for experiment_id, old_uri in connection.execute(find_moved, (experiment, artifacts_uri)).fetchall():
            connection.execute(move_runs, (old_uri, artifacts_uri, experiment_id))
            connection.execute(move_experiment, (artifacts_uri, experiment_id))


def share_artifacts(uri: str, run_ids: Iterable[str], folder_uri: str) -> None:
    """Points several MLflow runs at one folder of artifacts, so that their common report is stored only once.

    MLflow has no call for that, so its database at `uri` is edited directly.
    """
    from sqlalchemy import NullPool, create_engine, text

    options = {"timeout": _BUSY_SECONDS} if uri.startswith("sqlite") else {}
    update = text("UPDATE runs SET artifact_uri = :folder WHERE run_uuid = :id")
    with create_engine(uri, poolclass=NullPool, connect_args=options).begin() as connection:
        for run_id in run_ids:
            connection.execute(update, {"folder": folder_uri, "id": run_id})


def set_aside_if_damaged(file: Path) -> None:
    """Renames MLflow's SQLite file if it is damaged, so that a new one can be built from the results folder.

    The damaged file is kept, for whatever a user added to it by hand.
    """
    if not file.exists() or _is_whole(file):
        return
    set_aside = file.with_name(f"{file.name}.damaged")
    file.replace(set_aside)
    for suffix in ("-journal", "-wal", "-shm"):  # SQLite's side files, which mustn't be applied to the new database
        file.with_name(file.name + suffix).unlink(missing_ok=True)
    say(f"{file} was damaged, and is now {set_aside.name}. `sync` fills the new one with every stored row.")


def _is_whole(file: Path) -> bool:
    """Whether an SQLite file has MLflow's main tables and passes its integrity check. If not, it must be rebuilt.

    Trouble that isn't damage, such as a lock, raises, so that a sound file is never replaced.
    """
    try:
        with contextlib.closing(sqlite3.connect(file, timeout=_BUSY_SECONDS)) as connection:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            return {"experiments", "runs"} <= tables and connection.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return False
        raise
