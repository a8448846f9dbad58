import pytest

from tests import helpers
from tests.helpers import LABELS, MODELS, PLUGINS, cli, run

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")


def test_nan_logits_are_never_correct_and_batch_dependence_is_flagged(toy):
    rows = run(*toy, "--n", 60, "--attacks", "pgd@steps=5", "--defenses", f"{PLUGINS}:NanLogits,{PLUGINS}:BatchMean")
    assert 0 in LABELS[:60]
    assert set(rows["NanLogits"]["correct"].values()) == {0}
    assert rows["NanLogits"]["verdict"] == "worse"
    assert "non-finite-logits" in rows["NanLogits"]["flags"]
    assert "batch-dependent" in rows["BatchMean"]["flags"]


def test_a_model_for_normalised_input_is_named_before_any_attack(toy):
    flags = [
        "--models",
        f"{MODELS}:expects_normalised",
        "--n",
        100,
        "--attacks",
        "pgd@steps=1",
        "--no-audit",
        "--no-tracking",
    ]
    before_attacks, _, _ = cli("run", *toy, *flags).err.partition("expect about")
    assert "expects-normalised-input" in before_attacks
    assert "near-chance" in before_attacks


def test_a_defence_that_changes_nothing_is_flagged_with_the_cause(toy):
    flags = ["--models", f"{helpers.MODELS}:fragile", "--n", 20, "--attacks", "none"]
    rows = run(*toy, *flags, "--defenses", "rfi@k=36,rfi@k=1,logit-scale@scale=1")
    assert rows["rfi@k=36"]["flags"] == ["no-effect", "keeps-every-direction"]
    assert rows["logit-scale@scale=1"]["flags"] == ["no-effect"]
    assert "no-effect" not in rows["rfi@k=1"]["flags"] + rows["none"]["flags"]
