"""Real CIFAR images, against the unmodified library's recorded verdicts. Full-size figures are in the docs."""

import json

import pandas as pd
import pytest

from tests.helpers import run, verdicts


@pytest.fixture
def cifar(shared):
    """Gives the options that choose one of the CIFAR models, with its data."""

    def flags(model):
        dataset = "cifar100" if model == "cnn100" else "cifar10"
        return ["--models", f"{shared}/models/nets.py:{model}", "--data", shared / "data" / dataset]

    return flags


def reference(shared, name):
    """The recorded verdicts for each image."""
    return pd.read_csv(shared / f"reference/{name}.csv")


def test_autoattack_breaks_the_same_images(shared, cifar):
    run(*cifar("cnn100"), "--n", 100, "--attacks", "apgd-ce,apgd-dlr,autoattack")
    for attack in ("clean", "apgd-ce", "apgd-dlr", "autoattack"):
        assert (verdicts(attack) != reference(shared, "cnn100-none")[attack][:100]).sum() <= 1, attack


def test_resnet20_has_its_published_clean_accuracy(cifar):
    assert run(*cifar("resnet20"), "--attacks", "none")["none"]["correct"] == {"clean": 9173}


def test_rfi_and_sodef_on_cnn10(cifar):
    rows = run(*cifar("cnn10"), "--n", 1000, "--attacks", "none", "--defenses", "rfi,rfi@k=20,sodef")
    assert rows["rfi"]["fitted"]["rank"] == 28
    assert rows["rfi"]["correct"]["clean"] == 594
    assert rows["rfi@k=20"]["fitted"]["rank"] == 46
    assert rows["rfi@k=20"]["correct"]["clean"] == 618
    assert rows["sodef"]["correct"]["clean"] >= 630 - 30
    assert rows["sodef"]["fitted"]["max_jacobian_diagonal"] < 0


def test_antiadvs_gain_is_an_illusion(cifar):
    base, row = run(*cifar("cnn10"), "--n", 200, "--attacks", "apgd-ce,transfer", "--defenses", "antiadv").values()
    assert row["correct"]["clean"] == 133
    assert abs(row["correct"]["apgd-ce"] - 99) <= 4
    assert base["correct"]["worst"] <= 54
    assert row["correct"]["worst"] <= base["correct"]["worst"] + 1
    assert "transfer-beats-direct" in row["flags"]
    assert row["verdict"] == "no evidence"


def published(shared, model):
    """The options that choose one of the published robust models, with its data."""
    dataset = "mnist" if model.startswith("mnist") else "cifar10"
    return ["--models", f"{shared}/models/published.py:{model}", "--data", shared / "data" / dataset]


@pytest.mark.parametrize(
    ("model", "eps", "saving"),
    [
        ("cnn10", "8/255", 100),
        ("cnn100", "8/255", 100),
        ("resnet20", "1/255", 30),
        ("cifar_mix", "2/255", 100),
        ("mnist_adv", "0.3", 25),
    ],
)
def test_fast_matches_autoattack_for_a_fraction_of_the_passes(shared, cifar, model, eps, saving):
    theirs = reference(shared, f"{model}-none")
    costs = json.loads((shared / f"reference/{model}-none.json").read_text())
    passes = sum(cost["forward"] + cost["backward"] for stage, cost in costs.items() if stage != "apgd-dlr")
    flags = published(shared, model) if model in ("cifar_mix", "mnist_adv") else cifar(model)
    row = run(*flags, "--n", len(theirs), "--eps", eps, "--attacks", "fast")["none"]
    assert row["correct"]["fast"] <= theirs.autoattack.sum()
    assert row["flags"] == []
    assert saving * sum(row["passes"]["fast"].values()) <= passes


@pytest.mark.parametrize(("norm", "eps", "n", "theirs"), [("L1", 10, 200, 20), ("L2", 1.5, 50, 25)])
@pytest.mark.slow
def test_fast_beats_autoattack_where_inactive_units_hide_the_way(shared, norm, eps, n, theirs):
    row = run(*published(shared, "mnist_adv"), "--n", n, "--norm", norm, "--eps", eps, "--attacks", "fast")["none"]
    assert row["correct"]["fast"] < theirs


def test_fast_leaves_exactly_the_images_that_a_verifier_proves_robust(shared):
    run(*published(shared, "mnist_exact"), "--n", 500, "--eps", 0.1, "--attacks", "fast")
    assert (verdicts("fast") == (reference(shared, "mnist_exact-truth").verdict == "robust")).all()
