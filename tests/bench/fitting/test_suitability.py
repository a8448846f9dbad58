from pathlib import Path

import pytest

from bench.config import registry, suite
from tests.helpers import MODELS, PLUGINS, cli, refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast")


def test_without_a_training_split_only_the_defences_that_need_one_are_refused(toy):
    Path("toy/train.npz").unlink()
    flags = [*toy, "--n", 10, "--attacks", "none", "--no-tracking", "--defenses"]
    assert "to fit rfi, sodef on" in refusal("run", *flags, "rfi,antiadv,sodef")
    assert "NeedsTraining" in refusal("run", *flags, f"{PLUGINS}:NeedsTraining")
    assert list(run(*flags, f"antiadv,{PLUGINS}:Detach")) == ["none", "antiadv", "Detach"]


def test_the_survey_names_every_built_in():
    experiment, _ = suite.resolve("survey", {})
    assert [named.label for named in experiment.defenses] == list(registry.DEFENSES.built_in)
    assert experiment.models[0].label == "digits-cnn"
    assert experiment.threats[0].eps == "0.15"


def test_the_survey_of_a_users_model_has_the_usual_eps():
    experiment, _ = suite.resolve("survey", {"models": "nets.py:mine"})
    assert experiment.threats[0].eps == "8/255"


def test_the_survey_lists_the_defences_that_dont_apply(toy):
    Path("toy/train.npz").unlink()
    assert "shows none" in refusal("run", *toy, "--defenses", "dent")
    flags = ["--suite", "survey", *toy, "--n", 10, "--defenses", "jpeg,rfi,dent,diffpure", "--no-audit"]
    flags += ["--attacks", "pgd@steps=1"]
    assert list(run(*flags)) == ["none", "jpeg"]
    notes = cli("report").out
    assert "rfi: it needs a training" in notes
    assert "dent: it adapts BatchNorm" in notes
    assert "diffpure: goo" in notes  # the hub's name for its default model
    assert cli("verify").status == 0
    assert cli("status").status == 0


def test_sodef_with_too_few_dimensions_is_listed_by_the_survey_and_fails_alone_elsewhere(toy):
    flags = [*toy, "--n", 10, "--defenses", "sodef@dim=4,rfi", "--attacks", "pgd@steps=1", "--no-audit"]
    assert list(run("--suite", "survey", *flags)) == ["none", "rfi"]
    assert "SODEF needs 9 dimensions" in cli("report").out
    rows = run(*flags, status=1)
    assert rows["sodef@dim=4"]["failed"]
    assert not rows["rfi"]["failed"]


def test_defences_that_need_a_head_are_refused_by_name_and_others_run(toy):
    flags = [*toy, "--models", f"{MODELS}:softmax", "--n", 10, "--attacks", "none"]
    assert "Can't apply rfi, sodef to" in refusal("run", *flags, "--defenses", "rfi,antiadv,sodef")
    assert "antiadv" in run(*flags, "--defenses", "antiadv")
