import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import helpers
from tests.browser import open_page
from tests.helpers import MODELS, PLUGINS, cli, finish, mlflow_runs, start, wait_for
from tests.mlflow_server import mlflow_server

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
UNAUDITED = ["--n", 40, "--attacks", "pgd", "--no-audit", "--defenses"]
QUICK = ["--n", 40, "--attacks", "pgd", "--defenses", "rfi"]


def artifacts_of(client, run):
    return {file.path for file in client.list_artifacts(run.info.run_id)}


@pytest.mark.parametrize(
    "cut", [lambda size: 0, lambda size: 100, lambda size: size // 2], ids=["empty", "the header", "half"]
)
@pytest.mark.slow
def test_sync_rebuilds_a_truncated_database(toy, cut):
    assert cli("run", *toy, "--n", 10, "--attacks", "none", "--defenses", "rfi").status == 0
    database = Path("results/mlflow.db")
    os.truncate(database, cut(database.stat().st_size))
    result = helpers.finish(helpers.start("sync"))
    assert result.status == 0, result
    assert "was damaged" in result.err, result
    copy = shutil.copy(database, Path("copy.db").absolute())
    _, runs = mlflow_runs(f"sqlite:///{copy}")
    assert len(runs) == 2


@pytest.mark.slow
def test_mlflow_runs_have_labels_and_one_colour_per_defence_and_share_one_report(toy):
    flags = ["run", *toy, "--models", f"Net={MODELS}:linear", "--seed", "0,1", *UNAUDITED]
    assert cli(*flags, "Draft=rfi@k=1").status == 0
    assert cli(*flags, "antiadv,Ours=rfi@k=1").status == 0
    client, runs = mlflow_runs()
    colours = {run.info.run_name: run.data.tags["mlflow.runColor"] for run in runs}
    assert sorted(colours) == [f"Net / {name}, seed {seed}" for name in ("Ours", "antiadv", "none") for seed in (0, 1)]
    assert len({(name.partition(",")[0], colour) for name, colour in colours.items()}) == 3
    assert len(set(colours.values())) == 3
    assert all("report.html" in artifacts_of(client, run) for run in runs)
    stored_copies = {file.stat().st_ino for file in Path("results/mlflow-artifacts").rglob("report.html")}
    assert len(stored_copies) == 1  # the second command has every row of the first


def test_each_row_is_one_flat_run_and_syncing_adds_nothing(toy):
    plugin = shutil.copy(PLUGINS, "=it's 50% <a&b>.py")
    flags = [*toy, *QUICK, "--defenses", f"rfi@k=3,{plugin}:Detach", "--attacks", f"{plugin}:Fgsm@overshoot=0.5"]
    assert cli("run", *flags).status == 0
    client, runs = mlflow_runs()
    by_defense = {run.data.params["defense"]: run for run in runs}
    assert len(runs) == 3
    for row in helpers.records():
        run = by_defense[row["defense"]]
        assert run.info.status == "FINISHED"
        assert run.data.metrics["accuracy/worst"] == 100 * row["correct"]["worst"] / 40
        assert run.data.metrics["cost/overhead"] == row["overhead"]
        assert run.data.tags["flags"] == ", ".join(row["flags"])
        assert {"hardware", "version.torch"} <= run.data.tags.keys()
        assert {"table.md", "table.tex.txt", "report.html", "stages.pdf"} <= artifacts_of(client, run)
    assert by_defense["rfi@k=3"].data.params["params.k"] == "3"

    client.delete_experiment(runs[0].info.experiment_id)
    for _ in range(2):
        assert cli("sync").status == 0
    _, runs_after = mlflow_runs()
    assert {run.info.run_id for run in runs_after} == {run.info.run_id for run in runs}
    assert len(client.get_metric_history(runs[0].info.run_id, "accuracy/clean")) == 1


@pytest.mark.slow
def test_a_moved_folder_still_opens_its_charts_in_a_browser(toy):
    assert finish(start("run", *toy, *QUICK, "--out", "before")).status == 0
    Path("before").rename("déplacé ici")
    assert len(helpers.records("déplacé ici")) == 2
    server = start("ui", "--out", "déplacé ici", "--port", helpers.free_port(), stderr=subprocess.DEVNULL)
    try:
        link = server.stdout.readline().strip()
        assert link.startswith("http://127.0.0.1:")
        client, runs = mlflow_runs(link.partition("/#")[0])
        assert "rfi" in Path(client.download_artifacts(runs[0].info.run_id, "table.md", ".")).read_text()
        with open_page(link) as (page, _, _):
            page.get_by_text("accuracy/worst").first.wait_for(timeout=120_000)
            assert page.get_by_text("models.py:linear / rfi").count() > 0
    finally:
        server.terminate()
        assert finish(server).status == 0
    assert not Path("before").exists()


@pytest.mark.slow
def test_a_server_that_dies_in_mid_run_costs_one_warning_and_sync_completes_the_record(toy):
    port = helpers.free_port()
    uri = f"http://127.0.0.1:{port}"
    Path("hold").touch()
    with mlflow_server(port):
        flags = ["--n", 600, "--attacks", f"{PLUGINS}:Held", "--defenses", "rfi", "--workers", 1]
        process = start("run", *toy, *flags, env={"MLFLOW_TRACKING_URI": uri})
        wait_for(lambda: list(Path().glob("held-*")))
        _, runs = mlflow_runs(uri)
        assert runs == []
    Path("hold").unlink()
    result = finish(process)
    assert result.status == 0, result
    assert result.err.count("Warning") == 1, result
    assert "rfi" in result.out, result
    assert cli("sync", "--tracking-uri", uri).status == 1
    with mlflow_server(port):
        for _ in range(2):
            assert cli("sync", "--tracking-uri", uri).status == 0
        client, runs = mlflow_runs(uri)
        assert [run.info.status for run in runs] == ["FINISHED"] * 2
        assert client.list_artifacts(runs[0].info.run_id)


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_a_separate_server_takes_more_than_forty_rows_and_one_copy_of_their_report(toy):
    defenses = ",".join(f"logit-scale@scale={scale}" for scale in range(2, 43))
    helpers.run(*toy, "--n", 5, "--attacks", "none", "--no-timing", "--defenses", defenses)
    port = helpers.free_port()
    uri = f"http://127.0.0.1:{port}"

    def synced():
        result = cli("sync", "--tracking-uri", uri)
        assert result.status == 0, result
        return {run.info.run_id: run for run in mlflow_runs(uri)[1]}

    def holder_of(runs):
        (holder,) = [run for run in runs.values() if "report_in_run" not in run.data.tags]
        assert {run.data.tags.get("report_in_run") for run in runs.values()} == {None, holder.info.run_id}
        assert {"report.html", "table.tex.txt"} <= artifacts_of(mlflow_runs(uri)[0], holder)
        return holder.info.run_id

    def looks_of(runs):
        return {run_id: (run.info.run_name, run.data.tags["mlflow.runColor"]) for run_id, run in runs.items()}

    with mlflow_server(port):
        runs = synced()
        assert [run.info.status for run in runs.values()] == ["FINISHED"] * 42
        names, colours = zip(*looks_of(runs).values(), strict=True)
        assert len(set(names)) == len(set(colours)) == 42
        holder = holder_of(runs)
        (page,) = Path("mlartifacts").rglob("report.html")
        written = page.stat().st_mtime_ns
        assert [run.to_dictionary() for run in synced().values()] == [run.to_dictionary() for run in runs.values()]
        assert page.stat().st_mtime_ns == written

        page.unlink()
        assert holder_of(synced()) == holder

        mlflow_runs(uri)[0].delete_run(holder)
        left = synced()
        assert holder_of(left) != holder
        del runs[holder]
        assert looks_of(left) == looks_of(runs)


def test_no_tracking_works_without_mlflow(toy, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "mlflow"] or ["mlflow"]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError):
        __import__("mlflow")
    assert cli("run", *toy, *QUICK, "--no-tracking").status == 0
    assert not Path("results/mlflow.db").exists()
