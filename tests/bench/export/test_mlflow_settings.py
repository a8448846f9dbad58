"""MLflow's own variables, and stores that others use too."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from mlflow import MlflowClient

from bench.cli.mlflow_ui import charts_link
from bench.export.mlflow import causes
from tests.helpers import cli, run

pytestmark = pytest.mark.usefixtures("no_forecast", "no_plots")


@pytest.fixture
def client(toy, mlflow_database):
    """An MLflow client for the database in a results folder whose one row is not yet logged."""
    run(*toy, "--n", 10, "--attacks", "none", "--defenses", "none")
    return MlflowClient(f"sqlite:///{Path('results/mlflow.db').absolute()}")


def report_folders(client, name):
    """The folder of artifacts of each undefended run in the experiment `name`. Each must hold the report."""
    runs = client.search_runs([client.get_experiment_by_name(name).experiment_id], "tags.label = 'none'")
    assert all("report.html" in {file.path for file in client.list_artifacts(run.info.run_id)} for run in runs)
    return [run.info.artifact_uri.removeprefix("file://") for run in runs]


def test_the_experiment_is_the_one_that_mlflows_variables_name(client, monkeypatch, tmp_path):
    theirs = client.create_experiment("theirs", (tmp_path / "chosen").as_uri())
    client.create_run(theirs, tags={"key": "not ours"})
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/thèse")
    assert cli("sync").status == 0
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", theirs)
    assert "MLFLOW_EXPERIMENT_ID names 'theirs'" in cli("sync").err
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "")
    assert cli("sync").status == 0
    assert cli("sync").status == 0
    (named,) = report_folders(client, "/Users/me/thèse")
    (numbered,) = report_folders(client, "theirs")
    assert named.startswith(f"{tmp_path}/results/")
    assert numbered.startswith(f"{tmp_path}/chosen/")
    assert client.get_experiment_by_name("defense-bench") is None
    client.delete_experiment(theirs)
    assert "'theirs' was deleted" in cli("sync").err
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "99")
    assert "refused" in cli("sync").err


@pytest.mark.parametrize("made_elsewhere", [False, True])
def test_with_any_database_the_report_lies_beside_the_results_that_were_logged_first(client, tmp_path, made_elsewhere):
    uri = f"sqlite+pysqlite:///{shutil.copy('results/mlflow.db', tmp_path / 'shared.db')}"
    if made_elsewhere:
        MlflowClient(uri).create_experiment("defense-bench", (tmp_path / "colleague/mlflow-artifacts").as_uri())
    assert cli("sync", "--tracking-uri", uri).status == 0
    (folder,) = report_folders(MlflowClient(uri), "defense-bench")
    assert folder.startswith(f"{tmp_path}/{'colleague' if made_elsewhere else 'results'}/mlflow-artifacts/")
    assert not Path("mlruns").exists()


@pytest.mark.parametrize(("status", "cure"), [(403, "experiment 'defense-bench'"), (401, "MLFLOW_TRACKING_PASSWORD")])
def test_a_server_that_lets_us_only_read_is_not_called_out_of_reach(client, status, cure):
    class Handler(BaseHTTPRequestHandler):
        """A server that allows only reading, and answers as MLflow's basic-auth app does."""

        def answer(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reads = self.command == "GET" or self.path.endswith("/search")
            experiment = {"experiment_id": "1", "name": "defense-bench", "lifecycle_stage": "active"}
            self.send_response(200 if reads else status)
            self.end_headers()
            self.wfile.write((json.dumps({"experiment": experiment}) if reads else "Denied").encode())

        do_GET = do_POST = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            result = cli("sync", "--tracking-uri", f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
    assert result.status == 1, result
    assert cure in result.err, result
    assert "out of reach" not in result.err, result


def test_no_message_or_link_shows_a_password():
    error = OSError("can't reach https://me:p@ss@host/api")
    assert (
        causes.explain(error, experiment="") == "MLflow is out of reach (OSError: can't reach https://me:***@host/api)."
    )
    assert charts_link("https://me:p@ss@host/", "1").startswith("https://host/#/experiments/1/")
