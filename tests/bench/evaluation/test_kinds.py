"""The kind of result that docs/architecture.md adds, as it is written there."""

import io
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from bench.evaluation.kinds import KINDS

from tests import helpers, models
from tests.helpers import PLUGINS, attacked, cli, finish, start

MODULE = re.search(r"```python\n(.*?)```", (helpers.ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
FLAGS = ["--n", 100, "--attacks", "pgd@steps=1", "--no-audit", "--defenses", f"{PLUGINS}:Mirror"]


@pytest.fixture
def top_five():
    namespace = {}
    exec(MODULE, namespace)
    KINDS.append(kind := namespace["TopFive"]())
    yield kind
    KINDS.remove(kind)


def in_top_five():
    images = helpers.IMAGES[:100]
    labels = helpers.LABELS[:100]
    logits = models.linear()(images.flip(-1))
    return ((logits > logits.gather(1, labels[:, None])).sum(1) < 5).numpy()


def test_a_new_kind_reaches_the_store_every_format_and_mlflow(toy, top_five, mlflow_database, no_forecast, no_plots):
    assert cli("run", *toy, *FLAGS, "--workers", 1).status == 0
    share = 100 * in_top_five().mean()
    row = helpers.records()[1]
    assert row["correct"]["clean"] < row["figures"]["top5"]["value"] == share < 100
    for format in ("table", "markdown", "latex", "html"):
        text = cli("report", "--format", format).out
        assert "Top-5" in text, format
        assert f"{share:.2f}" in text, format
    assert "Top-5" in cli("report", "--columns", "top5").out
    assert pd.read_csv(io.StringIO(cli("report", "--format", "csv").out)).top5.tolist() == [100, share]
    assert (helpers.samples().top5[-100:] == in_top_five()).all()
    assert {run.data.metrics["figures/top5"] for run in helpers.mlflow_runs()[1]} == {100, share}
    before = attacked()
    helpers.run(*toy, *FLAGS)
    assert attacked() == before
    assert cli("verify").status == 0


def test_a_kind_that_fails_is_shown_as_failed_and_leaves_the_worst_case(toy, top_five, no_forecast):
    top_five.measure = lambda task: 1 / 0
    row = helpers.run(*toy, *FLAGS, "--no-timing", status=1)["Mirror"]
    assert row["failed"] == {"top5": "ZeroDivisionError: division by zero"}
    assert "worst" in row["correct"]
    assert cli("report", "--format", "markdown").out.count("| failed |") == 2


@pytest.mark.slow
def test_it_takes_one_module_and_its_registration(toy):
    for package in ("attacks", "bench", "defenses", "reports"):
        shutil.copytree(helpers.ROOT / package, f"source/{package}")
    Path("source/bench/evaluation/top_five.py").write_text(MODULE)
    with Path("source/bench/evaluation/kinds.py").open("a") as kinds:
        kinds.write("from bench.evaluation.top_five import TopFive; KINDS.append(TopFive())\n")
    source = {"PYTHONPATH": str(Path("source").absolute())}
    result = finish(start("run", *toy, *FLAGS, "--workers", 2, env=source))
    assert result.status == 0, result
    assert f"{100 * in_top_five().mean():.2f}" in result.out, result
    assert all("figures/top5" in run.data.metrics for run in helpers.mlflow_runs()[1])
