"""Three experiments and twelve rows, logged to a separate `mlflow server`, as a browser shows them."""

import colorsys
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from bench.cli.mlflow_ui import charts_link
from tests import helpers
from tests.browser import open_page
from tests.helpers import cli, mlflow_runs
from tests.mlflow_server import mlflow_server
from tests.reports.figures import legend_of, saved_figures

EXPERIMENTS = [("0.02", "pgd"), ("0.03", "pgd"), ("0.03", "fast")]
PATIENCE = 60_000


def names_apart(seen):
    assert len({run.info.run_name for run in seen.runs}) == 12
    assert len({run.data.tags["mlflow.runColor"] for run in seen.runs}) == 12
    assert {"rfi, Linf 0.02, pgd", "rfi, Linf 0.03, fast"} < {run.info.run_name for run in seen.runs}


def filters(seen):
    def count(query):
        return len(seen.client.search_runs([seen.experiment], query))

    assert count("metrics.eps > 0.025") == 8
    assert count("params.attacks = 'fast'") == 4
    assert count(f"tags.experiment = '{seen.runs[0].data.tags['experiment']}'") == 4


def among_saved_views(seen):
    """MLflow drops a view on the way back from a run, so its menu must offer ours."""
    seen.page.goto("about:blank")
    seen.page.goto(seen.link)
    seen.page.get_by_text("Worst case against cost").wait_for(timeout=PATIENCE)
    seen.page.get_by_role("link", name="none, Linf 0.02, pgd").first.click(timeout=PATIENCE)
    seen.page.get_by_role("tab", name="Artifacts").wait_for(timeout=PATIENCE)
    seen.page.go_back()
    seen.page.get_by_role("button", name="defense-bench").click(timeout=PATIENCE)
    seen.page.get_by_role("menu").get_by_text("defense-bench").click(timeout=PATIENCE)
    seen.page.get_by_role("columnheader", name="verdict").first.wait_for(timeout=PATIENCE)  # it opens as a table
    seen.page.locator("label:has(input[value=CHART])").click(timeout=PATIENCE)
    seen.page.get_by_text("Worst case against cost").wait_for(timeout=PATIENCE)
    assert "viewStateShareKey=defense-bench" in seen.page.url


def table_columns(seen):
    seen.page.goto("about:blank")
    seen.page.goto(seen.link.replace("=CHART", "=TABLE"))
    seen.page.get_by_role("columnheader", name="verdict").first.wait_for(timeout=PATIENCE)
    assert seen.page.get_by_role("gridcell", name="0.02", exact=True).count() == 4
    assert seen.page.get_by_role("gridcell", name="no evidence").count() > 0


def worst_case_first(seen):
    for arrive in (seen.page.reload, lambda: seen.page.goto(seen.link.partition("&viewState")[0])):
        arrive()
        seen.page.wait_for_timeout(500)
        first = seen.page.locator("[data-testid=experiment-view-compare-runs-card]").first
        first.wait_for(timeout=PATIENCE)
        assert "worst" in first.inner_text().splitlines()[0].lower()


def named_scatter(seen):
    points = seen.page.locator(".scatterlayer .point")
    points.first.wait_for(timeout=PATIENCE)
    assert points.count() == 12
    box = max((point.bounding_box() for point in points.all()), key=lambda box: box["x"])
    for offset in (0, 1):
        seen.page.mouse.move(box["x"] + box["width"] / 2 + offset, box["y"] + box["height"] / 2)
    tooltip = seen.page.get_by_test_id("tooltip-container")
    tooltip.get_by_text(re.compile(r"antiadv, Linf 0.0\d, (pgd|fast)")).wait_for(timeout=PATIENCE)


def named_artifact(seen):
    with saved_figures() as figures:
        cli("report", "--format", "html")
    assert sorted(legend_of(figures[0])) == ["antiadv", "logit-scale", "none", "rfi"]
    (latest,) = [run for run in seen.runs if run.data.tags["row"] == helpers.records()[1]["id"]]
    logged = seen.client.download_artifacts(latest.info.run_id, "tradeoff.png", ".")
    assert Path(logged).read_bytes() == Path("results/report/tradeoff.png").read_bytes()


def readable_bars(seen):
    bars = seen.page.locator(".barlayer").first.locator(".point path")
    bars.first.wait_for(timeout=PATIENCE)
    assert bars.count() == 12
    assert min(bar.bounding_box()["height"] for bar in bars.all()) >= 16


def visible_in_the_dark(seen):
    for run in seen.runs:
        shares = [byte / 255 for byte in bytes.fromhex(run.data.tags["mlflow.runColor"][1:])]
        assert 0.25 < colorsys.rgb_to_hls(*shares)[1] < 0.8


def duration(seen):
    records = {record["id"]: record for record in json.loads(cli("report", "--all", "--format", "json").out)}
    for run in seen.runs:
        measured = sum(records[run.data.tags["row"]]["seconds"].values())
        assert 0 < (run.info.end_time - run.info.start_time) / 1000 == pytest.approx(measured, abs=0.003, rel=0.6)


def deleted_and_renamed(seen):
    deleted, renamed = (run.info.run_id for run in seen.runs[:2])
    seen.client.delete_run(deleted)
    seen.client.update_run(renamed, name="mine")
    assert cli("sync", "--tracking-uri", seen.uri).status == 0
    names = {run.info.run_id: run.info.run_name for run in mlflow_runs(seen.uri)[1]}
    assert len(names) == 11
    assert names[renamed] == "mine"


POINTS = [
    names_apart,
    filters,
    named_scatter,
    readable_bars,
    worst_case_first,
    among_saved_views,
    table_columns,
    named_artifact,
    visible_in_the_dark,
    duration,
    deleted_and_renamed,
]


@pytest.fixture
def seen(toy):
    port = helpers.free_port()
    found = SimpleNamespace()
    found.uri = f"http://127.0.0.1:{port}"
    with mlflow_server(port):
        flags = [*toy, "--n", 40, "--no-audit", "--workers", 1, "--tracking-uri", found.uri]
        for eps, attack in EXPERIMENTS:
            assert (
                cli("run", *flags, "--defenses", "rfi,antiadv,logit-scale", "--eps", eps, "--attacks", attack).status
                == 0
            )
        found.client, found.runs = mlflow_runs(found.uri)
        found.experiment = found.runs[0].info.experiment_id
        found.link = charts_link(found.uri, found.experiment)
        with open_page(found.link, 1900, 1400) as (found.page, _, _):
            yield found


@pytest.mark.first
def test_each_point(seen, subtests):
    """One test, so that one worker pays for the server."""
    for point in POINTS:
        with subtests.test(point.__name__):
            point(seen)
