"""The database behind MLflow: making our SQLite file safely, and noticing damage."""

import contextlib
import sqlite3
import uuid
from pathlib import Path

from bench.errors import say
from bench.machine.files import write_atomically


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
    from mlflow import MlflowClient

    file.parent.mkdir(parents=True, exist_ok=True)
    scratch = file.with_name(f".mlflow-{uuid.uuid4().hex}.db")
    MlflowClient(uri_of(scratch))  # which builds the tables
    # MLflow keeps the file open, and Windows neither renames nor deletes an open file.
    write_atomically(file, scratch.read_bytes())
    for leftover in file.parent.glob(".mlflow-*"):  # also those of processes that were killed here
        with contextlib.suppress(OSError):
            leftover.unlink()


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


def _is_whole(file: Path, busy_seconds: float = 30) -> bool:
    """Whether an SQLite file is not empty and passes SQLite's integrity check. If not, it must be rebuilt.

    Trouble that isn't damage, such as a lock held for `busy_seconds`, raises, so that a sound file is never replaced.
    """
    try:
        with contextlib.closing(sqlite3.connect(file, timeout=busy_seconds)) as connection:
            is_empty = connection.execute("PRAGMA schema_version").fetchone() == (0,)
            return not is_empty and connection.execute("PRAGMA quick_check").fetchone() == ("ok",)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return False
        raise
