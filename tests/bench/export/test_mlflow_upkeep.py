"""What a user does to the results folder and in MLflow's UI outlasts `sync`."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from bench.export.mlflow import artifacts, charts, moving
from tests.helpers import cli, mlflow_runs, run

pytestmark = pytest.mark.usefixtures("no_forecast", "no_plots", "logged")
QUICK = ["--n", 5, "--attacks", "none", "--no-timing", "--defenses"]


@pytest.fixture
def logged(toy, mlflow_database, no_forecast, no_plots):
    run(*toy, *QUICK, "antiadv,logit-scale")
    assert cli("sync").status == 0


def synced(out="results"):
    """MLflow's client after a `sync`, and the active runs by their defence."""
    result = cli("sync", "--out", out)
    assert result.status == 0, result
    client, runs = mlflow_runs(f"sqlite:///{Path(out, 'mlflow.db').absolute()}")
    by_defense = {each.data.params["defense"]: each for each in runs}
    assert len(by_defense) == len(runs)
    return client, by_defense


def folder_of(logged_run):
    return artifacts.local_path(logged_run.info.artifact_uri)


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_a_moved_folder_keeps_what_the_user_did_to_its_runs(is_cut_short, monkeypatch):
    client, before = synced()
    mine = before["logit-scale"].info.run_id
    client.update_run(mine, name="mine")
    client.set_tag(mine, "mlflow.runColor", "#123456")
    client.log_text(mine, "my notes", "notes.txt")
    for step in range(3):
        client.log_metric(mine, "my_series", step, step=step)
    client.delete_run(before["antiadv"].info.run_id)
    out = Path("results").rename("déplacé 100%").absolute()
    if is_cut_short:
        with monkeypatch.context() as patch:
            patch.setattr(moving, "_copy_run", lambda *_: 1 / 0)
            assert cli("sync", "--out", out).status == 1
    client, after = synced(out)
    assert after.keys() == {"none", "logit-scale"}
    kept = after["logit-scale"]
    assert (kept.info.run_name, kept.data.tags["mlflow.runColor"]) == ("mine", "#123456")
    assert [point.value for point in client.get_metric_history(kept.info.run_id, "my_series")] == [0, 1, 2]
    assert {"notes.txt", "report.html"} <= {file.path for file in client.list_artifacts(kept.info.run_id)}
    assert folder_of(kept).is_relative_to(out)
    assert after["none"].data.metrics == before["none"].data.metrics
    assert after["none"].info.end_time == before["none"].info.end_time
    assert not Path("results").exists()
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", before["none"].info.experiment_id)
    assert synced(out)[1]["logit-scale"].info.run_id == kept.info.run_id
    assert len(client.search_experiments(filter_string="name LIKE 'defense-bench%'")) == 2


def test_the_runs_of_an_earlier_release_which_share_a_folder_keep_its_files(toy):
    _, runs = synced()
    shared = Path("results/mlflow-artifacts/reports", runs["none"].data.tags["experiment"]).absolute()
    shutil.copytree(folder_of(runs["none"]), shared)
    (shared / "notes.txt").write_text("my notes")
    with contextlib.closing(sqlite3.connect("results/mlflow.db")) as connection, connection:
        connection.execute("UPDATE runs SET artifact_uri = ?", [shared.as_uri()])  # as release 0.3 did
    run(*toy, *QUICK, "logit-scale@scale=2")
    _, runs = synced()
    assert "antiadv" in (shared / "table.md").read_text()
    assert "antiadv" not in (shared / runs["none"].data.tags["experiment"] / "table.md").read_text()
    _, runs = synced(Path("results").rename("moved"))
    assert all((folder_of(each) / "report.html").exists() for each in runs.values())
    assert (folder_of(runs["antiadv"]) / "notes.txt").read_text() == "my notes"


def test_deleted_artifacts_are_made_again():
    shutil.rmtree("results/mlflow-artifacts")
    _, runs = synced()
    for folder in map(folder_of, runs.values()):
        assert (folder / "table.tex.txt").read_text() == (folder / "table.tex").read_text()
        assert (folder / "report.html").stat().st_nlink == 3


def test_deleting_a_run_recolours_no_other():
    client, before = synced()
    client.delete_run(before["antiadv"].info.run_id)
    _, after = synced()
    assert after["logit-scale"].data.tags["mlflow.runColor"] == before["logit-scale"].data.tags["mlflow.runColor"]


def test_our_view_has_no_plot_of_what_was_not_measured():
    client, _ = mlflow_runs()
    view = json.loads(client.get_experiment_by_name("defense-bench").tags[charts.VIEW_TAG])
    assert {chart["type"] for chart in json.loads(view["state"])["compareRunCharts"]} == {"BAR"}


def test_our_saved_view_stays_as_the_user_saved_it():
    client, _ = mlflow_runs()
    experiment = client.get_experiment_by_name("defense-bench")
    view = json.loads(experiment.tags[charts.VIEW_TAG])
    edited = json.dumps(view | {"updatedAt": view["createdAt"] + 1, "state": "{}"})
    client.set_experiment_tag(experiment.experiment_id, charts.VIEW_TAG, edited)
    synced()
    assert client.get_experiment(experiment.experiment_id).tags[charts.VIEW_TAG] == edited
