"""Rows are pooled, paired and told apart by what was run, whatever they are called."""

import json
import shutil
from pathlib import Path

import pytest

from tests import helpers
from tests.helpers import MODELS, cli, run

pytestmark = pytest.mark.usefixtures("no_forecast")
QUICK = ["--n", 20, "--attacks", "pgd@steps=1", "--no-audit", "--no-timing"]
MINE = """
import os
from pathlib import Path
import torch

class Mine:
    def fit(self, model, train):
        if os.environ.get("FAIL"):
            raise RuntimeError("no convergence")
        return {"shift": float(Path("shift.txt").read_text()) + 0.01 * train.images.mean() + FIT_NOISE}

    def wrap(self, model, state):
        shift = state["shift"] + WRAP_NOISE
        model.register_forward_pre_hook(lambda _, x: x[0] + (shift + float(os.environ.get("SHIFT", 0))) * x[0].flip(-1))
        return model
"""
NOISE = "1e-3 * torch.rand(())"


def write_mine(fit="0", wrap="0"):
    """Writes a defence that adds these expressions to its shift, as it fits and as it wraps. Returns its flags."""
    Path("shift.txt").write_text("0")
    Path("mine.py").write_text(MINE.replace("FIT_NOISE", fit).replace("WRAP_NOISE", wrap))
    return ["--defenses", "mine.py:Mine"]


def json_of_whole_folder():
    return json.loads(cli("report", "--all", "--format", "json").out)


def accuracy_table():
    """The headings and rows of the first table that `report --all` prints."""
    table, _, _ = cli("report", "--all", "--details").out.partition("\n\n")
    _title, _column_titles, _rule, *lines = table.splitlines()
    return lines


@pytest.mark.parametrize(
    ("fit", "change", "names"),
    [
        ("0", "code", ["version 1", "version 2"]),
        ("0", "file", ["version 1", "version 2"]),
        (NOISE, "file", ["version 1", "version 2"]),
        ("0", "variable", ["version 1", "version 2"]),
        (NOISE, "train-n", ["train-n all", "train-n 50"]),
    ],
)
def test_a_changed_defence_is_no_further_seed_of_its_old_self(toy, monkeypatch, fit, change, names):
    flags = [*toy, *QUICK, *write_mine(fit)]
    run(*flags)
    if change == "code":
        write_mine(fit="0.5")
    if change == "file":
        Path("shift.txt").write_text("0.5")
    if change == "variable":
        monkeypatch.setenv("SHIFT", "0.5")
    run(*flags, "--seed", 1, *(["--train-n", 50] if change == "train-n" else []))
    assert [row["variant"] for row in json_of_whole_folder()] == ["", "", *names]
    _, undefended, *lines = accuracy_table()
    assert "±" in undefended
    for name, line in zip(names, lines, strict=True):
        assert name in line
        assert "±" not in line
    header, *_ = cli("report", "--all", "--format", "samples").out.splitlines()
    assert "variant" in header


@pytest.mark.parametrize("noise", [{}, {"fit": NOISE}, {"wrap": NOISE}])
def test_seeds_of_an_unchanged_defence_are_one_line(toy, noise):
    flags = [*toy, *QUICK, *write_mine(**noise)]
    run(*flags)
    run(*flags, "--seed", 1)
    _heading, undefended, mine = accuracy_table()
    assert "±" in undefended
    assert "±" in mine


def test_an_edit_that_is_run_under_the_same_seed_replaces_its_old_self(toy):
    run(*toy, *QUICK, *write_mine())
    edited = run(*toy, *QUICK, *write_mine(fit="0.5"))["Mine"]
    _, shown = json_of_whole_folder()
    assert shown["id"] == edited["id"]
    assert shown["variant"] == ""


@pytest.mark.parametrize("other", [[], ["--n", 21]])
def test_two_models_under_one_label_get_two_headings(toy, other):
    run(*toy, *QUICK, "--models", f"Net={MODELS}:linear")
    run(*toy, *QUICK, "--models", f"Net={MODELS}:fragile", *other)
    first, _, second, _ = accuracy_table()
    _, _, first_hash = first.partition(", model ")
    _, _, second_hash = second.partition(", model ")
    assert first_hash
    assert first_hash != second_hash


def test_two_data_folders_of_one_name_are_each_named(toy):
    run(*toy, *QUICK)
    helpers.write_toy_data(Path("other/toy"), n=100)
    run(*toy, *QUICK, "--data", "other/toy", "--n", 30)
    assert len({row["setting"] for row in json_of_whole_folder() if row["setting"].startswith("data ")}) == 2


def test_other_names_for_the_same_thing_make_one_group_and_one_mlflow_run(toy, mlflow_database, no_plots):
    run(*toy, *QUICK, "--eps", "0.1")
    shutil.copy(MODELS, "renamed.py")
    shutil.copytree("toy", "copied")
    run(*toy, *QUICK, "--eps", "1/10", "--models", "renamed.py:linear", "--data", "copied", "--defenses", "rfi")
    assert [line.split()[0] for line in accuracy_table()] == ["renamed.py:linear", "none", "rfi"]
    assert cli("sync").status == 0
    _, runs = helpers.mlflow_runs()
    assert len(runs) == 2


def test_one_command_that_names_a_defence_in_two_ways_shows_both(toy):
    assert len(run(*toy, *QUICK, "--defenses", "logit-scale,logit-scale@scale=1000")) == 3


@pytest.mark.parametrize("later", [["--defenses", "mine.py:Mine,rfi"], []], ids=["another command", "the same"])
def test_a_later_fit_that_fails_hides_no_finished_row(toy, monkeypatch, later):
    flags = [*toy, *QUICK, *write_mine()]
    finished = run(*flags)["Mine"]
    monkeypatch.setenv("FAIL", "1")
    for _ in range(2):
        assert run(*flags, *later, status=1)["Mine"]["failed"]
    earlier, latest = [row for row in json_of_whole_folder() if row["defense"] == "mine.py:Mine"]
    assert earlier["correct"] == finished["correct"]
    assert not earlier["failed"]
    assert latest["correct"] == {}
    assert latest["failed"]


def test_samples_name_the_norm_where_rows_differ_in_it(toy):
    run(*toy, *QUICK, "--norm", "L2", "--eps", 1)
    assert "norm" not in helpers.samples()
    run(*toy, *QUICK, "--norm", "L1", "--eps", 1)
    header, *lines = cli("report", "--all", "--format", "samples").out.splitlines()
    assert "prediction,norm," in header
    assert {line.split(",")[-4] for line in lines} == {"L1", "L2"}
