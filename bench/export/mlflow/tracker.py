"""Keeps MLflow up to date as a view of the store."""

import logging
import os
from pathlib import Path
from typing import Any

from bench.config.hashing.keys import key_of
from bench.errors import InputError, say
from bench.export.mlflow import artifacts, causes, database, fields, moving, runs
from bench.export.mlflow.runs import MlflowRun, RunIndex
from bench.machine.files import lock_beside, scratch_for
from bench.results import report_folder, selection
from bench.store.manifest import Manifest
from bench.store.store import Store
from reports.analysis import pooling
from reports.render.json_format import to_json
from reports.result import Result

_DEFAULT_EXPERIMENT = "defense-bench"
# Without this tag, an experiment opens on a page about language models.
_EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
# These are read when MLflow is imported. By default it sends telemetry, and waits four minutes for a dead server.
_QUIET_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


class Tracker:
    """Logs a results folder to MLflow, with one run for each result.

    Args:
        store: The results folder.
        uri: The tracking URI. By default it is MLFLOW_TRACKING_URI, or else an SQLite file in the `folder`.
        folder: Where that file and the runs' artifacts go. By default, the results folder.
    """

    def __init__(self, store: Store, uri: str | None, folder: Path | None = None) -> None:
        """Decides where the results folder `store` is logged to in MLflow, without connecting yet.

        That is `uri`, or else MLFLOW_TRACKING_URI, or else an SQLite file in the folder. If the folder is read-only,
        that file goes in a temporary one.
        """
        self.store = store
        self.folder = folder or (scratch_for(store.root) if store.read_only else store.root)
        """Where our own database, its artifacts and the lock are."""
        self.database = self.folder / "mlflow.db"
        self.uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or database.uri_of(self.database)
        self.embedded = self.uri == database.uri_of(self.database)
        """Whether MLflow uses our own database."""
        self.working = True
        """False once an `attempt` has failed."""
        self.experiment_id = ""
        """The id of the MLflow experiment, once connected."""
        self._experiment_name = _DEFAULT_EXPERIMENT
        self._client: Any = None
        self._lock_file = self.folder / "locks" / "mlflow"
        self._artifacts = self.folder / artifacts.FOLDER

    def attempt(self, manifest: Manifest | None = None, with_report: bool = False) -> None:
        """Logs an experiment's results so far to MLflow, or with no `manifest` only connects. It never raises.

        Trouble with MLflow must not end a long evaluation, so it costs one warning, and later attempts do nothing.
        """
        if not self.working:
            return
        try:
            self.publish([manifest] if manifest else [], with_report)
        except Exception as error:
            self.working = False
            say(f"Warning: {self.explain(error)} The run goes on; `sync` uploads it later.")

    def explain(self, error: Exception) -> str:
        """Says for the user why publishing to MLflow raised `error`, and what to do about it."""
        return causes.explain(error, self._experiment_name)

    def publish(self, manifests: list[Manifest], with_report: bool = True) -> int:
        """Logs these experiments to MLflow as far as they have come, with an MLflow run per model, defence and eps.

        A repeat changes nothing, so it can be called again and again while an evaluation goes on.

        Args:
            manifests: The experiments' stored settings, oldest first. A `run` command with several seeds has one for
                each, and any of them brings the others along.
            with_report: Whether the runs get the HTML page, plots and tables as artifacts.

        Returns:
            How many of the logged results are finished.
        """
        self._connect()
        if not manifests:
            return 0
        # Newest first: a result that two commands share shows its latest comparison.
        commands = {manifest.command_id: manifest for manifest in reversed(manifests)}
        handled: set[str] = set()
        finished = 0
        with lock_beside(self._lock_file):
            index = runs.find_all(self._client, self.experiment_id)
            tried = selection.values_tried(self.store)  # every setting that was attacked, to correct p-values for
            for manifest in commands.values():
                seeds = self.store.all_seeds_of(manifest)
                for_report, loggable = self._read_command(seeds, with_report, tried)
                # A result that a newer command has logged already is skipped.
                new = [result for result in loggable if handled.isdisjoint(_identifiers(result))]
                handled.update(identifier for result in new for identifier in _identifiers(result))
                # A run that a user has deleted stays deleted.
                results = [result for result in new if not runs.is_deleted(runs.run_of(result, index))]
                finished += sum(map(runs.is_finished, results))

                # The runs' tag `digest` holds this hash of all that was logged, so that a repeat can be skipped.
                checksum = key_of([to_json(result) for result in results], with_report)
                updated = self._update_runs(results, manifest, index, checksum)
                if results and with_report:
                    logged = [index[fields.run_key(result)] for result in results]
                    if updated or not artifacts.is_attached(self._client, logged, manifest.command_id):
                        files = report_folder.render(self.store, seeds[0], for_report)
                        artifacts.attach(self._client, logged, manifest.command_id, files)
                # This comes last, so that a run which was cut short anywhere above is logged again.
                for run in updated:
                    self._client.set_tag(run.info.run_id, "digest", checksum, synchronous=True)
            runs.arrange(self._client, self.experiment_id)  # names, colours and charts
        return finished

    def _connect(self) -> None:
        """Opens MLflow's client and finds the experiment to log to, once. A missing SQLite file is made first.

        MLflow is first imported here, as that takes seconds, and as it reads our settings from the environment then.
        """
        if self._client is not None:
            return
        for name, value in _QUIET_DEFAULTS.items():  # no telemetry, no progress bars, and short timeouts
            os.environ.setdefault(name, value)
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        with lock_beside(self._lock_file):  # so that two processes don't both create the database or the experiment
            if self.embedded:  # our own SQLite file, which can be rebuilt from the results
                database.set_aside_if_damaged(self.database)
                database.create(self.database)
            elif self.uri.startswith("sqlite:///"):
                database.create(Path(self.uri.removeprefix("sqlite:///")))
            elif database.is_database(self.uri):
                database.require_reachable(self.uri)
            client = MlflowClient(self.uri)
            experiment = self._find_experiment(client)
            if self.embedded:  # the results folder may have moved since MLflow stored its artifacts' paths
                experiment = moving.follow(client, experiment, self._artifacts)
            self.experiment_id = experiment.experiment_id
            self._client = client

    def _find_experiment(self, client: Any) -> Any:
        """The MLflow experiment to log to: that of MLFLOW_EXPERIMENT_ID or MLFLOW_EXPERIMENT_NAME, or else our default.

        A name that doesn't exist yet is created, and our default is restored if it was deleted. Raises `InputError` if
        the two variables disagree, or name another deleted experiment.
        """
        wanted_name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
        wanted_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_name = wanted_name or wanted_id or _DEFAULT_EXPERIMENT
        if wanted_id:
            experiment = client.get_experiment(wanted_id)
        else:
            experiment = client.get_experiment_by_name(self._experiment_name)
        if experiment is None:  # only a lookup by name gives None
            # With a database and no location, MLflow would put the artifacts under the current working folder.
            location = self._artifacts.as_uri() if database.is_database(self.uri) else None
            return client.get_experiment(client.create_experiment(self._experiment_name, location, _EXPERIMENT_TAGS))
        self._experiment_name = experiment.name
        if wanted_id and wanted_name and wanted_name != experiment.name:
            raise InputError(
                f"MLFLOW_EXPERIMENT_ID names {experiment.name!r}, and not {wanted_name!r}. Unset one of the two."
            )
        if experiment.lifecycle_stage == "deleted":
            if experiment.name != _DEFAULT_EXPERIMENT:  # restoring it would bring back other people's runs
                raise InputError(f"MLflow's experiment {experiment.name!r} was deleted. Restore it, or name another.")
            client.restore_experiment(experiment.experiment_id)
        return experiment

    def _read_command(
        self, seeds: list[Manifest], with_examples: bool, tried: selection.ValuesTried
    ) -> tuple[list[Result], list[Result]]:
        """Reads the results of one `run` command (an experiment for each of its `seeds`), to log them to MLflow.

        While any result is unfinished, the attached HTML report covers only the images that they have all finished, so
        that it compares like with like. A finished result's MLflow run still gets its whole figures, and an unfinished
        one with no figures yet gets no run. `tried` lists each defence's parameter values that were ever attacked in
        this folder, so that p-values are corrected for multiple comparisons.

        Returns:
            The results for the report, and those for the runs, the latter in the table's order.
        """
        whole = selection.load(self.store, [seeds], with_examples=with_examples, tried=tried)
        ordered = pooling.in_table_order(whole)
        if all(map(runs.is_finished, ordered)):
            return whole, ordered
        so_far = selection.load(self.store, [seeds], with_examples=with_examples, tried=tried, so_far=True)
        loggable = []
        # `part` is the same result, on only the images that all have finished.
        for result, part in zip(ordered, pooling.in_table_order(so_far), strict=True):
            if runs.is_finished(result):
                loggable.append(result)
            # `part` is logged if its attacks have all ended, or if it stops short of the `planned_n` images (None
            # otherwise) and has any accuracy to show.
            elif runs.is_finished(part) or (part.setup.planned_n and part.accuracy.counts):
                loggable.append(part)
        return so_far, loggable

    def _update_runs(
        self, results: list[Result], manifest: Manifest, index: RunIndex, checksum: str
    ) -> list[MlflowRun]:
        """Logs each of one command's results whose MLflow run is missing or out of date, and returns those runs.

        Args:
            results: The results, in the table's order.
            manifest: The stored settings of that `run` command, for its id and its start time.
            index: The existing MLflow runs, by the two tags that tie one to its result: `row`, the result's id, and
                `key`, a hash that stays the same as more images finish. New runs are added to it.
            checksum: A hash of all that is to be logged. A run whose tag `digest` equals it is up to date.
        """
        updated = []
        for position, result in enumerate(results):
            run = runs.run_of(result, index)
            if run is None:
                # The runs start a millisecond apart, so that they keep the table's order.
                start_time = int(1000 * manifest.started) + position
                run = self._client.create_run(self.experiment_id, start_time, {"row": result.id})
            index[fields.run_key(result)] = run
            if run.data.tags.get("digest") != checksum:
                runs.log(self._client, run, result, manifest.command_id)
                updated.append(run)
        return updated


def _identifiers(result: Result) -> set[str]:
    """The two hashes by which a result's MLflow run may be found. Of results that share one, only the newest is logged.

    `run_key` stays the same as more images finish. The id finds a run whose logging was cut short before it got that.
    """
    return {fields.run_key(result), result.id}
