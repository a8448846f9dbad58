"""MLflow as a view of the store: one flat run per table row. The only module that imports MLflow."""

import contextlib
import logging
import os
import re
import sqlite3
import tempfile
import time
import uuid
from pathlib import Path
from typing import Any

from bench import results
from bench.errors import one_line, say
from bench.keys import key_of
from bench.plan import Manifest
from bench.store import Store
from reports import flags, summary
from reports.summary import Record

EXPERIMENT = "defense-bench"
# Read when MLflow is imported. By default it sends telemetry, and waits four minutes for a dead server.
QUIET_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class Tracker:
    def __init__(self, store: Store, uri: str | None) -> None:
        self.store, self.database = store, store.root / "mlflow.db"
        self.uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or _sqlite_uri(self.database)
        self.embedded = self.uri == _sqlite_uri(self.database)
        self.working = True
        self._client: Any = None
        self.experiment_id = ""

    def attempt(self, manifest: Manifest | None = None, with_report: bool = False) -> None:
        """Connects, and publishes an experiment. A run is worth more than its record: trouble is one warning."""
        try:
            if self.working:
                self.connect()
                self.publish([manifest] if manifest else [], with_report)
        except Exception as error:
            self.working = False
            say(f"Warning: MLflow is out of reach ({one_line(error)[:120]}). The run goes on; `sync` uploads it later.")

    def connect(self) -> None:
        if self._client is not None:
            return
        for name, value in QUIET_DEFAULTS.items():
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        with self.store.lock("mlflow"):
            if self.uri.startswith("sqlite:///"):
                _create_database(self.database if self.embedded else Path(self.uri.removeprefix("sqlite:///")))
            artifacts = (self.store.root / "mlflow-artifacts").as_uri()
            if self.embedded:
                _follow_move(self.database, artifacts)
            client = MlflowClient(self.uri)
            experiment = client.get_experiment_by_name(EXPERIMENT)
            if experiment is None:
                # A server keeps artifacts itself; with a database they would follow the working folder.
                location = artifacts if self.uri.startswith("sqlite:") else None
                self.experiment_id = client.create_experiment(EXPERIMENT, location)
            else:
                self.experiment_id = experiment.experiment_id
                if experiment.lifecycle_stage == "deleted":
                    client.restore_experiment(self.experiment_id)
            self._client = client

    def publish(self, manifests: list[Manifest], with_report: bool = True) -> int:
        """Logs the finished rows, and returns their number. Doing it again changes nothing."""
        seen: set[str] = set()
        with self.store.lock("mlflow"):
            # Newest first: a row that two experiments share shows its latest comparison.
            for manifest in reversed(manifests):
                rows = results.load(self.store, manifest, with_pictures=with_report)
                records = [r for r in summary.summarise(rows) if not r["pending"] and r["id"] not in seen]
                seen |= {record["id"] for record in records}
                digest = key_of(records, with_report)
                stale = [(record, run) for record in records if _digest(run := self._run_of(record)) != digest]
                with tempfile.TemporaryDirectory() as folder:
                    if stale and with_report:
                        results.write_report(self.store, manifest, rows, Path(folder))
                    for record, run in stale:
                        self._log(record, run, folder if with_report else None, digest)
        return len(seen)

    def _run_of(self, record: Record) -> Any:
        # The tag is a hash, so no user's text enters the filter.
        found = self._client.search_runs([self.experiment_id], f"tags.row = '{record['id']}'", max_results=1)
        name = f"{record['model']} / {record['defense']}"
        return (
            found[0]
            if found
            else self._client.create_run(self.experiment_id, tags={"row": record["id"]}, run_name=name)
        )

    def _log(self, record: Record, run: Any, artifacts: str | None, digest: str) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now, run_id = int(1000 * time.time()), run.info.run_id
        metrics = {_safe(name): value for name, value in _metrics(record).items()}
        params = {_safe(name): str(value)[:500] for name, value in _params(record).items()}
        self._client.log_batch(
            run_id,
            [Metric(name, value, now, 0) for name, value in metrics.items() if run.data.metrics.get(name) != value],
            # Sending a changed parameter would drop the whole batch.
            [Param(name, value) for name, value in params.items() if name not in run.data.params],
            [RunTag(_safe(name), value) for name, value in _tags(record).items()],
        )
        if artifacts:
            self._client.log_artifacts(run_id, artifacts)
        self._client.set_terminated(run_id, "FAILED" if record["failed"] else "FINISHED")
        # Last, so that a run cut short anywhere above is logged again.
        self._client.set_tag(run_id, "digest", digest)


def _digest(run: Any) -> str | None:
    digest: str | None = run.data.tags.get("digest")
    return digest


def _params(record: Record) -> dict[str, Any]:
    params = {key: record[key] for key in ("dataset", "model", "defense", "norm", "eps", "n", "seed", "precision")}
    return params | {f"{part}.{name}": value for part in ("params", "fitted") for name, value in record[part].items()}


def _metrics(record: Record) -> dict[str, float]:
    metrics = {f"accuracy/{name}": 100 * count / record["n"] for name, count in record["correct"].items()}
    if timing := record["timing"]:
        metrics |= {"cost/latency_ms": record["latency_ms"], "cost/overhead": record["overhead"]}
        metrics |= {"cost/latency_iqr_ms": timing["batched"]["iqr_ms"], "cost/peak_memory_mb": timing["peak_memory_mb"]}
        metrics |= {f"cost/batch1_{name}": timing["single"][name] for name in ("median_ms", "iqr_ms", "overhead")}
    metrics |= {f"cost/{name}_passes": count for name, count in (record["passes_per_prediction"] or {}).items()}
    if comparison := record["comparison"]:
        low, high = comparison["interval"]
        metrics |= {"change/points": 100 * comparison["change"], "change/low": 100 * low, "change/high": 100 * high}
        metrics |= {f"change/{name}": comparison[name] for name in ("won", "lost", "p_adjusted")}
    metrics |= {f"passes/{name}": sum(counts.values()) for name, counts in record["passes"].items()}
    metrics |= {f"published/{name}": figure for name, figure in (record["published"] or {}).items()}
    return metrics | {f"seconds/{name}": seconds for name, seconds in record["seconds"].items()}


def _tags(record: Record) -> dict[str, str]:
    tags = {"verdict": record["verdict"] or "", "flags": ", ".join(record["flags"])}
    tags["hardware"] = record["timing"]["hardware"] if record["timing"] else ""
    tags |= {f"flag.{name}": flags.EXPLANATIONS.get(name, "") for name in record["flags"]}
    tags |= {f"failed.{name}": cause for name, cause in record["failed"].items()}
    return tags | {f"version.{name}": version for name, version in record["versions"].items()}


def _safe(name: str) -> str:
    """MLflow rejects most punctuation in a name, and anything that reads as a relative path."""
    section, slash, rest = name.partition("/")
    return re.sub(r"[^\w. -]|\.\.", "_", section) + slash + re.sub(r"[^\w. -]|\.\.", "_", rest)[-200:]


def _sqlite_uri(database: Path) -> str:
    return "sqlite:///" + str(database).replace("%", "%25").replace("?", "%3F")


def _create_database(database: Path) -> None:
    """Under another name first: a kill while MLflow builds its tables would leave them unusable."""
    if database.exists():
        return
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import create_engine

    database.parent.mkdir(parents=True, exist_ok=True)
    for leftover in database.parent.glob(".mlflow-*"):
        leftover.unlink()
    scratch = database.with_name(f".mlflow-{uuid.uuid4().hex}.db")
    engine = create_engine(_sqlite_uri(scratch))
    _initialize_tables(engine)
    engine.dispose()
    scratch.replace(database)


def _follow_move(database: Path, artifacts: str) -> None:
    """MLflow stores absolute paths, and has no call to change them once the folder is moved."""
    with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        query = "SELECT experiment_id, artifact_location FROM experiments WHERE name = ? AND artifact_location != ?"
        for identifier, old in connection.execute(query, (EXPERIMENT, artifacts)).fetchall():
            update = "UPDATE runs SET artifact_uri = replace(artifact_uri, ?, ?) WHERE experiment_id = ?"
            connection.execute(update, (old, artifacts, identifier))
            connection.execute(
                "UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", (artifacts, identifier)
            )
