"""MLflow as a view of the store: one flat run per table row."""

import logging
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from bench.config.hashing.keys import key_of
from bench.errors import InputError, say
from bench.export.mlflow import causes, charts, database, fields, looks
from bench.machine.files import lock_beside, scratch_for
from bench.results import reading, selection
from bench.store.manifest import Manifest
from bench.store.store import Store
from reports.analysis import summary
from reports.records import Record
from reports.rows import AUDIT

EXPERIMENT = "defense-bench"
COLOUR = "mlflow.runColor"
# Without it, the experiment opens on a page about language models.
KIND = {"mlflow.experimentKind": "custom_model_development"}
GIVEN = "given_look"
"""The colour and the name that we last gave a run."""
# The experiment may hold any number of other runs.
OURS = "tags.`row` LIKE '%'"
RUNS_AT_ONCE = 500
MAX_NAME = 250
# Runs on a server can't share a folder. Past this many, only the first gets the report.
MAX_COPIES = 40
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
        self.uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or database.uri_of(self.database)
        self.embedded = self.uri == database.uri_of(self.database)
        self.working = True
        self._client: Any = None
        self._artifacts = self.folder / database.ARTIFACTS
        self._keeps_artifacts = False
        self.experiment_id = ""
        self._name = EXPERIMENT

    def attempt(self, manifest: Manifest | None = None, with_report: bool = False) -> None:
        """Publishes an experiment, if it can. A run is worth more than its record: trouble is one warning."""
        try:
            if self.working:
                self.publish([manifest] if manifest else [], with_report)
        except Exception as error:
            self.working = False
            say(f"Warning: {self.explain(error)} The run goes on; `sync` uploads it later.")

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
                database.set_aside_if_damaged(self.database)
            if self.uri.startswith("sqlite:///"):
                database.create(self.database if self.embedded else Path(self.uri.removeprefix("sqlite:///")))
            elif database.is_database(self.uri):
                database.require_reachable(self.uri)
            client = MlflowClient(self.uri)
            experiment = self._find_experiment(client)
            if self.embedded:
                database.follow_move(self.database, experiment.name, self._artifacts.as_uri())
            # A server keeps artifacts itself, and so may a bucket that the experiment names.
            self._keeps_artifacts = database.is_database(self.uri) and _is_ours_or_unset(experiment.artifact_location)
            self.experiment_id = experiment.experiment_id
            self._client = client

    def explain(self, error: Exception) -> str:
        return causes.of(error, self._name)

    def _find_experiment(self, client: Any) -> Any:
        """By MLflow's own variables, else ours. One that is named and missing is made."""
        name, number = (os.environ.get(f"MLFLOW_EXPERIMENT_{kind}") for kind in ("NAME", "ID"))
        self._name = name or number or EXPERIMENT
        experiment = client.get_experiment(number) if number else client.get_experiment_by_name(self._name)
        if experiment is None:
            # With a database they would follow the working folder.
            location = self._artifacts.as_uri() if database.is_database(self.uri) else None
            return client.get_experiment(client.create_experiment(self._name, location, KIND))
        self._name = experiment.name
        if name and name != experiment.name and number:
            raise InputError(f"MLFLOW_EXPERIMENT_ID names {experiment.name!r}, and not {name!r}. Unset one of the two.")
        if experiment.lifecycle_stage == "deleted":
            if experiment.name != EXPERIMENT:  # restoring it would bring back other people's runs
                raise InputError(f"MLflow's experiment {experiment.name!r} was deleted. Restore it, or name another.")
            client.restore_experiment(experiment.experiment_id)
        return experiment

    def publish(self, manifests: list[Manifest], with_report: bool = True) -> int:
        """Connects, logs each row as far as it is, and returns how many are finished. A repeat changes nothing."""
        self.connect()
        seen = set[str]()
        logged = 0
        if not manifests:
            return 0
        with lock_beside(self.folder / "locks" / "mlflow"):
            runs = self._runs()
            tried = selection.values_tried(self.store)
            # Newest first: a row that two commands share shows its latest comparison.
            for manifest in {each.command_id: each for each in reversed(manifests)}.values():
                seeds = self.store.with_other_seeds(manifest)
                rows = selection.load(self.store, [seeds], with_pictures=with_report, tried=tried)
                everything = summary.summarise(rows)
                if not all(map(_is_finished, everything)):
                    rows = selection.load(self.store, [seeds], with_pictures=with_report, tried=tried, so_far=True)
                    pairs = zip(everything, summary.summarise(rows), strict=True)
                    everything = [whole if _is_finished(whole) else part for whole, part in pairs]
                shown = [each for each in everything if _is_finished(each) or (each["planned_n"] and each["correct"])]
                records = [each for each in shown if not _tags(each) & seen]
                seen |= {tag for record in records for tag in _tags(record)}
                records = [each for each in records if not _is_deleted(_known_run(each, runs))]
                logged += sum(map(_is_finished, records))
                digest = key_of(records, with_report)
                stale = []
                for place, record in enumerate(records):
                    # A millisecond apart, so that they keep the table's order.
                    run = _known_run(record, runs) or self._client.create_run(
                        self.experiment_id, int(1000 * manifest.started) + place, {"row": record["id"]}
                    )
                    runs[fields.key(record)] = run
                    if run.data.tags.get("digest") != digest:
                        self._log(record, run, manifest.command_id)
                        stale.append(run)
                if stale and with_report:
                    self._attach(reading.report_files(self.store, seeds[0], rows), stale, manifest.command_id)
                # Last, so that a run cut short anywhere above is logged again.
                for run in stale:
                    self._client.set_tag(run.info.run_id, "digest", digest, synchronous=True)
            self._arrange()
        return logged

    def _arrange(self) -> None:
        """Names, colours and the prepared view, for all of our runs together. What a user has changed stays."""
        active = {run.info.run_id: run for run in self._runs().values() if not _is_deleted(run)}
        runs = sorted(active.values(), key=lambda run: (run.info.start_time, run.info.run_id))
        found = looks.of([run.data.tags | run.data.params for run in runs])
        for run, (name, shade) in zip(runs, found, strict=True):
            tags = run.data.tags
            name = name[:MAX_NAME]
            before = tags.get(GIVEN, "").partition(" ")[::2]
            if before != (shade, name):
                if before[0] in ("", tags.get(COLOUR)):
                    self._client.set_tag(run.info.run_id, COLOUR, shade, synchronous=True)
                if before[1] in ("", run.info.run_name):
                    self._client.set_tag(run.info.run_id, "mlflow.runName", name, synchronous=True)
                self._client.set_tag(run.info.run_id, GIVEN, f"{shade} {name}", synchronous=True)
        self._client.set_experiment_tag(self.experiment_id, charts.VIEW_TAG, charts.view(len(runs)))

    def _runs(self) -> dict[str, Any]:
        """Ours, deleted or not, by their row's key, and by its id too: earlier releases logged no key."""
        from mlflow.entities import ViewType

        runs = []
        token = None
        while True:
            runs += (
                page := self._client.search_runs(
                    [self.experiment_id], OURS, ViewType.ALL, RUNS_AT_ONCE, page_token=token
                )
            )
            if not (token := page.token):
                runs.sort(key=lambda run: not _is_deleted(run))
                return {run.data.tags[tag]: run for run in runs for tag in ("row", "key") if tag in run.data.tags}

    def _log(self, record: Record, run: Any, experiment: str) -> None:
        from mlflow.entities import Metric, Param, RunTag

        now = int(1000 * time.time())
        run_id = run.info.run_id
        safe = fields.safe
        metrics = {safe(name): value for name, value in fields.metrics(record).items()}
        params = {safe(name): str(value)[:500] for name, value in fields.params(record).items()}
        tags = {safe(name): value for name, value in fields.tags(record).items()}
        tags["experiment"] = experiment
        for tag in run.data.tags.keys() - tags.keys():
            # A row that fails keeps the metrics that it had so far.
            if tag.startswith(("flag.", "failed.", "audit")) or (tag == "so_far" and not record["failed"]):
                self._client.delete_tag(run_id, tag)
        changed = [
            Metric(name, value, now, 0) for name, value in metrics.items() if run.data.metrics.get(name) != value
        ]
        # Only once the audit has ended, as MLflow would draw every version of a step.
        for series, values in fields.series(record).items() if not (record["pending"] or record["planned_n"]) else ():
            if series not in run.data.metrics or any(each.key == "figures/curve_area" for each in changed):
                changed += [Metric(series, value, now, step) for step, value in enumerate(values)]
        self._client.log_batch(
            run_id,
            changed,
            # Sending a changed parameter would drop the whole batch.
            [Param(name, value) for name, value in params.items() if name not in run.data.params],
            [RunTag(name, value) for name, value in tags.items()],
            synchronous=True,  # even with MLFLOW_ENABLE_ASYNC_LOGGING, so that a failure is seen
        )
        if _is_finished(record):
            ended = run.info.start_time + int(1000 * record.get("seconds_in_all", 0))  # which makes its Duration
            self._client.set_terminated(run_id, "FAILED" if record["failed"] else "FINISHED", ended)
        else:
            self._client.update_run(run_id, "RUNNING")

    def _attach(self, files: dict[str, bytes], runs: list[Any], command_id: str) -> None:
        """A copy of the report for each run would take room by the square of the rows."""
        if self._keeps_artifacts:
            shared = self._artifacts / "reports"
            reading.save_report(files, shared / command_id)
            # One that has files of its own, from an earlier release or from its user, keeps its folder.
            own = [run for run in runs if _has_own_files(run)]
            ids = {run.info.run_id for run in runs} - {run.info.run_id for run in own}
            database.share_artifacts(self.uri, ids, (shared / command_id).as_uri())
            runs = own
        with tempfile.TemporaryDirectory() as folder:
            if runs:
                reading.save_report(files, Path(folder))
            for place, run in enumerate(runs):
                if place == 0 or len(runs) <= MAX_COPIES:
                    self._client.log_artifacts(run.info.run_id, folder)
                else:
                    self._client.set_tag(run.info.run_id, "report_in_run", runs[0].info.run_id, synchronous=True)


def _known_run(record: Record, runs: dict[str, Any]) -> Any:
    return runs.get(fields.key(record)) or runs.get(record["id"])


def _is_deleted(run: Any) -> bool:
    return run is not None and run.info.lifecycle_stage == "deleted"


def _is_finished(record: Record) -> bool:
    return set(record["pending"]) <= {AUDIT} and not record["planned_n"]


def _is_ours_or_unset(location: str) -> bool:
    """Unset, MLflow takes mlruns/ID in the folder where the experiment was made."""
    scheme, _, path, *_ = urlsplit(location)
    return scheme in ("", "file") and (Path(path).name == database.ARTIFACTS or Path(path).parent.name == "mlruns")


def _has_own_files(run: Any) -> bool:
    folder = Path(unquote(urlsplit(run.info.artifact_uri).path))
    return run.info.run_id in folder.parts and folder.exists()


def _tags(record: Record) -> set[str]:
    return {fields.key(record), record["id"]}
