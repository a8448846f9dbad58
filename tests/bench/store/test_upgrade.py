"""Stores that the released commits write: each opens whole, and `run` either resumes it or measures afresh."""

import io
import json
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests import helpers
from tests.helpers import attacked, cli, finish, start

pytestmark = pytest.mark.slow

COMMITS = {1: "67d5679", 3: "5d6055f", 4: "645b612"}
"""By the store format that each writes."""
QUICK = ["--no-tracking", "--workers", 1]

PLUGINS = """
import os
import torch

class Shift:
    def __init__(self, shift=0.0):
        self._shift = shift

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        shift = self._shift
        model.register_forward_pre_hook(lambda _, x: x[0] + shift * (x[0].flip(-1) - 0.5))
        return model

class Moody:
    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return Shift(float(os.environ.get("SHIFT", 0))).wrap(model, state)

class Step:
    def __init__(self, size=1.0):
        self._size = size

    def run(self, model, images, labels, context):
        loss = lambda logits, labels: torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return images + self._size * context.threat.eps * model.gradient(images, loss, labels)[2].sign()
"""


@pytest.fixture(scope="module")
def run_released(tmp_path_factory):
    """Runs the commit that writes a format in `results`, and returns the JSON rows that it reports."""

    def run_released(store_format, *flags, export_to=None):
        commit = COMMITS[store_format]
        archive = subprocess.run(["git", "archive", "--format=zip", commit], cwd=helpers.ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs commit {commit} in the history")
        source = tmp_path_factory.mktemp("release")
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(source)
        environment = {"PYTHONPATH": str(source)}
        result = finish(start("run", *flags, env=environment))
        assert result.status == 0, result
        assert json.loads(Path("results/store.json").read_text())["format"] == store_format
        if export_to:
            assert finish(start("export", export_to, env=environment)).status == 0
        return json.loads(finish(start("report", "--format", "json", env=environment)).out)

    return run_released


def counts(rows):
    return [row["correct"] for row in rows]


def without_titles(row):
    """A JSON row without the titles of the audit's attacks, which the upgrade changes."""
    if not row["audit"]:
        return row
    untitled = {name: list(row["audit"][name].values()) for name in ("taken", "pieces")}
    return row | {"audit": row["audit"] | untitled | {"text": None}}


def files_in(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("store_format", [1, 3])
def test_an_older_store_opens_whole_and_is_then_measured_afresh_without_loss(run_released, store_format, toy):
    Path("mine.py").write_text(PLUGINS)
    flags = [*toy, *QUICK, "--n", 20, "--eps", "0.02,0.03", "--attacks", "apgd-ce,mine.py:Step"]
    flags += ["--defenses", "rfi,antiadv,mine.py:Shift@shift=0.2"]
    then = run_released(store_format, *flags)
    (old_experiment,) = Path("results/experiments").iterdir()
    old_files = files_in("results/cells") | files_in(old_experiment)

    assert counts(helpers.records()) == counts(then)
    assert cli("verify").status == 0
    assert cli("export", "bundle.zip").status == 0
    zipfile.ZipFile("bundle.zip").extractall("review")
    assert cli("verify", "--trust-code", "--out", "review").status == 0
    assert counts(helpers.records("review")) == counts(then)

    assert "afresh: an earlier release stored its results" in cli("run", *flags).err
    assert files_in("results").items() > old_files.items()
    old_report = cli("report", "--experiment", old_experiment.name, "--format", "json")
    assert counts(json.loads(old_report.out)) == counts(then)
    assert cli("verify", "--all").status == 0
    for old_row, new_row in zip(then, helpers.records(), strict=True):
        assert new_row["id"] != old_row["id"]
        assert new_row["correct"]["worst"] <= old_row["correct"]["worst"]

    measured = attacked()
    assert "afresh" not in cli("run", *flags).err
    assert attacked() == measured


@pytest.mark.parametrize("store_format", [1, 3])
def test_the_examples_of_an_older_store_count_against_a_weaker_attack(run_released, store_format, toy):
    Path("mine.py").write_text(PLUGINS)
    flags = [*toy, *QUICK, "--n", 40]
    (then,) = run_released(store_format, *flags, "--attacks", "apgd-ce")
    now = helpers.run(*flags, "--attacks", "mine.py:Step@size=0", "--no-audit")["none"]
    assert then["correct"]["worst"] < then["correct"]["clean"]
    assert now["correct"]["mine.py:Step@size=0"] == then["correct"]["clean"]
    assert now["correct"]["stored"] == then["correct"]["worst"]
    assert now["correct"]["worst"] == then["correct"]["worst"]
    assert cli("verify").status == 0


def test_a_store_of_format_4_opens_whole_and_resumes_with_only_the_changed_attacks_repeated(run_released, toy):
    Path("mine.py").write_text(PLUGINS)
    defenses = f"Ours=bit-depth+rfi,mine.py:Shift@shift=0.2,{helpers.PLUGINS}:Blinkers"
    flags = [*toy, *QUICK, "--models", f"{helpers.MODELS}:fragile", "--n", 30, "--eps", "0.02,0.03", "--seed", "0,1"]
    flags += ["--attacks", "pgd,mine.py:Step", "--defenses", defenses]
    then = run_released(4, *flags)
    stored = attacked()
    assert "better" in {row["verdict"] for row in then}
    for old_row, opened in zip(then, helpers.records(), strict=True):
        for key in old_row.keys() - {"timing", "latency_ms", "overhead", "flags"}:
            assert without_titles(opened)[key] == without_titles(old_row)[key], key
        renamed = [flag.replace("still-finding", "earlier-method") for flag in old_row["flags"]]
        assert opened["flags"] == [flag for flag in renamed if flag != "noisy-timing"]
        for key in ("latency_ms", "overhead"):  # a timing that was marked as disturbed is left out
            assert opened[key] == (None if old_row["timing"]["noisy"] else old_row[key])
    assert cli("verify").status == 0
    assert cli("export", "bundle.zip").status == 0

    result = cli("run", *flags)
    assert result.status == 0
    assert "an earlier release" not in result.err
    assert attacked().items() >= stored.items()
    # `transfer`, `bpda` and the audit have changed, and run again. Their earlier examples still count.
    for old_row, new_row in zip(then, helpers.records(), strict=True):
        assert new_row["verdict"] == old_row["verdict"]
        assert new_row["correct"]["worst"] <= old_row["correct"]["worst"]
        for column in ("clean", "pgd", "mine.py:Step"):
            assert new_row["correct"][column] == old_row["correct"][column]
            assert new_row["seconds"][column] == old_row["seconds"][column]  # as it would not be, had it run again


def test_a_random_row_of_format_4_keeps_its_counts_until_it_is_measured_by_expected_accuracy(run_released, toy):
    flags = [
        *toy,
        *QUICK,
        "--n",
        30,
        "--attacks",
        "pgd",
        "--no-audit",
        "--defenses",
        f"{helpers.PLUGINS}:Noise@sigma=0.1",
    ]
    undefended, then = run_released(4, *flags)
    (old_experiment,) = Path("results/experiments").iterdir()
    _, opened = helpers.records()
    assert (opened["correct"], opened["draws"]) == (then["correct"], then["draws"])
    assert "earlier-method" in opened["flags"]
    assert cli("verify").status == 0

    assert "afresh: an earlier release" in cli("run", *flags).err
    resumed, now = helpers.records()
    assert resumed["seconds"]["pgd"] == undefended["seconds"]["pgd"]
    assert now["correct"]["clean"] == pytest.approx(now["draws"]["clean"]["mean"])
    assert "earlier-method" not in now["flags"]
    old_report = cli("report", "--experiment", old_experiment.name, "--format", "json")
    assert counts(json.loads(old_report.out)) == counts([undefended, then])
    assert cli("verify", "--all").status == 0


def test_the_mlflow_database_of_format_4_keeps_its_runs_and_takes_new_ones(run_released, toy):
    flags = [*toy, "--workers", 1, "--n", 20, "--attacks", "apgd-ce", "--no-audit", "--no-timing"]
    run_released(4, *flags, "--defenses", "antiadv")
    client, runs_then = helpers.mlflow_runs()
    assert len(runs_then) == 2
    for each in runs_then:
        client.set_tag(each.info.run_id, "mine", "kept")

    assert cli("sync").status == 0
    assert len(helpers.mlflow_runs()[1]) == 2
    assert cli("run", *flags, "--defenses", "rfi").status == 0

    _, runs_now = helpers.mlflow_runs()
    assert sorted(each.data.params["defense"] for each in runs_now) == ["antiadv", "none", "rfi"]
    for then in runs_then:
        now = client.get_run(then.info.run_id)
        assert now.data.tags["mine"] == "kept"
        assert now.data.metrics.items() >= then.data.metrics.items()
        assert "report.html" in {file.path for file in client.list_artifacts(now.info.run_id)}


def test_older_results_that_format_4_went_on_from_are_measured_afresh(run_released, toy):
    flags = [*toy, *QUICK, "--n", 20, "--attacks", "pgd", "--no-audit"]
    run_released(3, *flags)
    then = run_released(4, *flags)
    assert "afresh: an earlier release" in cli("run", *flags).err
    assert counts(helpers.records()) == counts(then)


@pytest.mark.parametrize("store_format", [1, 3])
def test_examples_that_were_judged_in_a_batch_are_only_checked_for_bounds_until_run(run_released, store_format, toy):
    flags = [*toy, *QUICK, "--n", 20, "--attacks", "pgd", "--defenses", f"{helpers.PLUGINS}:BatchMean"]
    then = run_released(store_format, *flags)
    assert counts(helpers.records()) == counts(then)
    before = cli("verify")
    assert before.status == 0
    assert "an earlier release judged them" in before.out
    cli("run", *flags)
    after = cli("verify")
    assert after.status == 0
    assert "an earlier release judged them" not in after.out


def test_the_wrong_counts_of_format_1_are_not_taken_over(run_released, toy, monkeypatch):
    """That release gave one key to plugins that differ in a private attribute or in what they read."""
    Path("mine.py").write_text(PLUGINS)
    flags = [*toy, *QUICK, "--n", 40, "--attacks", "mine.py:Step@size=0,mine.py:Step"]
    flags += ["--defenses", "mine.py:Shift@shift=0,mine.py:Shift@shift=0.9,mine.py:Moody"]
    then = run_released(1, *flags)
    assert len({count for row in then for count in row["correct"].values()}) == 1
    monkeypatch.setenv("SHIFT", "0.9")
    assert cli("verify").status == 1
    helpers.run(*flags)
    helpers.run(*flags, out="fresh")
    assert helpers.samples().equals(helpers.samples("fresh"))


def test_a_store_of_a_sorted_set_verifies_as_it_was_and_is_then_measured_on_a_fair_sample(run_released, toy):
    by_class = helpers.LABELS.argsort(stable=True)
    np.savez("toy/test.npz", images=helpers.IMAGES[by_class], labels=helpers.LABELS[by_class])
    flags = [*toy, *QUICK, "--n", 30, "--attacks", "pgd@steps=3", "--no-timing"]
    (then,) = run_released(4, *flags)
    assert counts(helpers.records()) == counts([then])
    assert cli("verify").status == 0
    now = helpers.run(*flags)["none"]
    assert len(then["per_class"]) < len(now["per_class"]) == 10
    assert cli("verify", "--all").status == 0


@pytest.mark.slow
def test_a_released_bundle_opens_and_verifies_but_for_its_packed_report(run_released, toy):
    Path("mine.py").write_text(PLUGINS)
    flags = [*toy, *QUICK, "--n", 20, "--attacks", "pgd", "--defenses", "rfi,mine.py:Shift@shift=0.2"]
    then = run_released(4, *flags, export_to="bundle.zip")
    helpers.unzip("bundle.zip", "review")
    Path("mine.py").unlink()
    assert counts(helpers.records("review")) == counts(then)
    assert cli("verify", "--out", "review").status == 3
    result = cli("verify", "--out", "review", "--trust-code")
    assert result.status == 0, result
    assert "which an earlier release made" in result.out
