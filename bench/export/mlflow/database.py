"""The database behind MLflow: making our SQLite file safely, noticing damage, and saying where the artifacts are."""

import contextlib
import sqlite3
import uuid
from collections.abc import Iterable
from pathlib import Path

from bench.errors import say

ARTIFACTS = "mlflow-artifacts"


def is_database(uri: str) -> bool:
    return uri.partition(":")[0].partition("+")[0] in ("sqlite", "postgresql", "mysql", "mssql")


def require_reachable(uri: str) -> None:
    """MLflow would try for 100 s, even with a wrong password."""
    from sqlalchemy import NullPool, create_engine

    create_engine(uri, poolclass=NullPool).connect().close()


def uri_of(database: Path) -> str:
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def create(database: Path) -> None:
    """Under another name first: a kill while MLflow builds its tables would leave them unusable."""
    if database.exists():
        return
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import create_engine

    database.parent.mkdir(parents=True, exist_ok=True)
    for leftover in database.parent.glob(".mlflow-*"):
        leftover.unlink()
    scratch = database.with_name(f".mlflow-{uuid.uuid4().hex}.db")
    engine = create_engine(uri_of(scratch))
    _initialize_tables(engine)
    engine.dispose()
    scratch.replace(database)


def follow_move(database: Path, experiment: str, artifacts: str) -> None:
    """MLflow stores absolute paths, and has no call to change them once the folder is moved."""
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        query = "SELECT experiment_id, artifact_location FROM experiments WHERE name = ? AND artifact_location != ?"
        query += f" AND artifact_location LIKE '%/{ARTIFACTS}'"  # any other is a user's own choice
        for identifier, old in connection.execute(query, (experiment, artifacts)).fetchall():
            update = "UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?) WHERE experiment_id = ?"
            connection.execute(update, (old, artifacts, identifier))
            connection.execute(
                "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (artifacts, identifier)
            )


def share_artifacts(database: Path | str, run_ids: Iterable[str], folder: str) -> None:
    """In a file, or at a URI. MLflow has no call to give several runs one folder."""
    from sqlalchemy import NullPool, create_engine, text

    uri = uri_of(database) if isinstance(database, Path) else database
    options = {"timeout": 30} if uri.startswith("sqlite") else {}
    update = text("UPDATE runs SET artifact_uri = :folder WHERE run_uuid = :id")
    with create_engine(uri, poolclass=NullPool, connect_args=options).begin() as connection:
        for run_id in run_ids:
            connection.execute(update, {"folder": folder, "id": run_id})


def set_aside_if_damaged(database: Path) -> None:
    """It is only a view, so a new one is built. The damaged file is kept for what a user added to it by hand."""
    if not database.exists() or _is_whole(database):
        return
    kept = database.with_name(f"{database.name}.damaged")
    database.replace(kept)
    for suffix in ("-journal", "-wal", "-shm"):
        database.with_name(database.name + suffix).unlink(missing_ok=True)
    say(f"{database} was damaged, and is now {kept.name}. `sync` fills the new one with every stored row.")


def _is_whole(database: Path) -> bool:
    try:
        with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            return {"experiments", "runs"} <= tables and connection.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return False
        raise
