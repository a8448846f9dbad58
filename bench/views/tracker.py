"""MLflow as a view of the store: one flat run per table row."""

import logging
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.errors import one_line, say
from bench.experiment.identity.keys import key_of
from bench.machine.files import lock_beside, scratch_for
from bench.store.manifest import Manifest
from bench.store.store import Store
from bench.views import mlflow_database, results
from reports import account, flags, summary
from reports.records import Record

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
        self.store = store
        self.folder = scratch_for(store.root) if store.read_only else store.root
        """Where the database, the artifacts and the lock are."""
        self.database = self.folder / "mlflow.db"
        self.uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or mlflow_database.uri_of(self.database)
        self.embedded = self.uri == mlflow_database.uri_of(self.database)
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
        with lock_beside(self.folder / "locks" / "mlflow"):
            if self.embedded:
                mlflow_database.set_aside_if_damaged(self.database)
            if self.uri.startswith("sqlite:///"):
                mlflow_database.create(self.database if self.embedded else Path(self.uri.removeprefix("sqlite:///")))
            artifacts = (self.folder / "mlflow-artifacts").as_uri()
            if self.embedded:
                mlflow_database.follow_move(self.database, EXPERIMENT, artifacts)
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
        with lock_beside(self.folder / "locks" / "mlflow"):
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
        tags = {_safe(name): value for name, value in _tags(record).items()}
        for name in run.data.tags.keys() - tags.keys():
            if name.startswith(("flag.", "failed.", "audit")):  # since mended
                self._client.delete_tag(run_id, name)
        self._client.log_batch(
            run_id,
            [Metric(name, value, now, 0) for name, value in metrics.items() if run.data.metrics.get(name) != value],
            # Sending a changed parameter would drop the whole batch.
            [Param(name, value) for name, value in params.items() if name not in run.data.params],
            [RunTag(name, value) for name, value in tags.items()],
        )
        if artifacts:
            self._client.log_artifacts(run_id, artifacts)
        self._client.set_terminated(run_id, "FAILED" if record["failed"] else "FINISHED")
        # Last, so that a run cut short anywhere above is logged again.
        self._client.set_tag(run_id, "digest", digest)


def _digest(run: Any) -> str | None:
    digest: str | None = run.data.tags.get("digest")
    return digest


def _params(record: Record) -> dict[str, object]:
    params = summary.pick(record, "dataset", "model", "defense", "norm", "eps", "n", "seed", "precision")
    params |= {f"params.{name}": value for name, value in record["params"].items()}
    return params | {f"fitted.{name}": value for name, value in record["fitted"].items()}


def _metrics(record: Record) -> dict[str, float]:
    metrics = {f"accuracy/{name}": 100 * count / record["n"] for name, count in record["correct"].items()}
    if timing := record["timing"]:
        batched, single = timing["batched"], timing["single"]
        metrics |= {
            "cost/latency_ms": batched["median_ms"],
            "cost/overhead": batched["overhead"],
            "cost/latency_iqr_ms": batched["iqr_ms"],
            "cost/peak_memory_mb": timing["peak_memory_mb"],
            "cost/batch1_median_ms": single["median_ms"],
            "cost/batch1_iqr_ms": single["iqr_ms"],
            "cost/batch1_overhead": single["overhead"],
        }
    metrics |= {f"cost/{name}_passes": count for name, count in (record["passes_per_prediction"] or {}).items()}
    if comparison := record["comparison"]:
        metrics |= {
            "change/points": 100 * comparison["change"],
            "change/low": 100 * comparison["interval"][0],
            "change/high": 100 * comparison["interval"][1],
            "change/won": comparison["won"],
            "change/lost": comparison["lost"],
            "change/p_adjusted": comparison["p_adjusted"],
        }
    if audit := record["audit"]:
        metrics |= {"audit/claimed": audit["claimed"], "audit/remaining": audit["remaining"]}
        metrics |= {f"audit/fell to {title}": count for title, count in audit["taken"].items()}
    for name, draws in (record["draws"] or {}).items():
        metrics[f"draws/{name} mean"] = 100 * draws["mean"] / record["n"]
        metrics[f"draws/{name} worst"] = 100 * draws["worst"] / record["n"]
    metrics |= {f"passes/{name}": sum(counts.values()) for name, counts in record["passes"].items()}
    metrics |= {f"published/{name}": figure for name, figure in (record["published"] or {}).items()}
    return metrics | {f"seconds/{name}": seconds for name, seconds in record["seconds"].items()}


def _tags(record: Record) -> dict[str, str]:
    tags = {"verdict": record["verdict"] or "", "flags": ", ".join(record["flags"])}
    tags["hardware"] = record["timing"]["hardware"] if record["timing"] else ""
    if audit := record["audit"]:
        tags |= {"audit": audit["text"], "audit.tests": "\n".join(account.describe_tests(audit["checks"]))}
    tags |= {f"flag.{name}": flags.EXPLANATIONS.get(name, "") for name in record["flags"]}
    tags |= {f"failed.{name}": cause for name, cause in record["failed"].items()}
    return tags | {f"version.{name}": version for name, version in record["versions"].items()}


def _safe(name: str) -> str:
    """MLflow rejects most punctuation in a name, and anything that reads as a relative path."""
    section, slash, rest = name.partition("/")
    return re.sub(r"[^\w. -]|\.\.", "_", section) + slash + re.sub(r"[^\w. -]|\.\.", "_", rest)[-200:]
