import io

import numpy as np
import pandas as pd
import pytest

from tests import helpers, models
from tests.helpers import IMAGES, LABELS, PLUGINS, cli, exact_radii, refusal, run

QUICK = "--curve", "--no-timing", "--n", 100


def radii(defense="none"):
    """Each image's radius as `report` gives it, with infinity for a robust one."""
    table = pd.read_csv(io.StringIO(cli("report", "--format", "radii").out))
    assert list(table) == ["dataset", "model", "defense", "norm", "index", "radius"]
    return table[table.defense.str.endswith(defense)].radius.fillna(np.inf).to_numpy()


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.05), ("L2", 0.2), ("L1", 0.24)])
def test_each_radius_is_within_a_percent_of_the_closed_form_and_never_below(toy, norm, eps):
    record = run(*toy, *QUICK, "--n", 200, "--norm", norm, "--eps", eps, "--attacks", "none")["none"]
    exact = exact_radii(models.linear()[1], IMAGES, LABELS, norm)
    found = radii()
    inside = exact < 0.99 * eps
    assert 5 < inside.sum() < 200
    assert np.all(found >= exact)
    assert found[inside] == pytest.approx(exact[inside], rel=0.01)
    assert record["curve"]["area"] == pytest.approx(exact.clip(max=eps).mean(), rel=0.01)
    if inside.mean() > 0.5:
        assert record["curve"]["median"] == pytest.approx(np.median(exact), rel=0.02)
    else:
        assert record["curve"]["median"] is None
    example_count = np.sum(np.isfinite(found) & (found > 0))
    assert cli("verify").out.startswith(f"{example_count} adversarial images checked: 0 problem(s).\n")


def test_one_search_serves_every_eps_and_enters_each_worst_case(toy):
    run(*toy, *QUICK, "--eps", "0.02,0.03,0.04", "--attacks", "pgd@steps=1")
    records = helpers.records()
    found = radii()
    assert [record["correct"]["worst"] for record in records] == [np.sum(found > eps) for eps in (0.02, 0.03, 0.04)]
    assert [record["correct"]["curve"] for record in records] == [
        helpers.provably_robust(models.linear()[1], IMAGES[:100], LABELS[:100], "Linf", eps).sum()
        for eps in (0.02, 0.03, 0.04)
    ]
    assert records[0]["curve"] == records[2]["curve"]
    # A later run takes up only those of its examples that lie within its own eps.
    later = run(*toy, "--no-timing", "--n", 100, "--eps", 0.02, "--attacks", "pgd@steps=1")["none"]
    assert later["correct"]["worst"] == records[0]["correct"]["worst"]
    assert cli("verify", "--all").status == 0


def test_defences_that_mask_their_gradients_lie_on_the_undefended_curve(toy):
    defenses = f"antiadv,logit-scale,{PLUGINS}:Detach"
    run(*toy, *QUICK, "--eps", 0.05, "--defenses", defenses, "--attacks", "none", "--no-audit")
    for defense in ("antiadv", "logit-scale", "Detach"):
        assert np.all(radii(defense) <= 1.01 * radii()), defense
    assert cli("verify").status == 0


def test_the_examples_of_other_attacks_count_where_the_search_missed_them(toy, monkeypatch):
    monkeypatch.setattr("attacks.search.radius.RadiusSearch.run", lambda search: search.images)
    rows = run(*toy, *QUICK, "--eps", 0.04, "--attacks", "pgd", "--defenses", "rfi", "--no-audit")
    for name, record in rows.items():
        correct = record["correct"]
        assert correct["pgd"] < 90, name
        assert correct["worst"] == correct["pgd"], name
        assert record["curve"]["correct"][-1] == correct["worst"], name
        found = radii(name)
        assert np.median(found[found <= 0.04]) < 0.039, name  # PGD's examples were shortened
    assert cli("verify").status == 0


def test_every_format_and_mlflow_show_the_curve_and_say_where_it_was_audited(toy, mlflow_database):
    flags = *toy, *QUICK, "--n", 30, "--eps", 0.04, "--attacks", "pgd", "--audit-all", "--workers", 1
    result = cli("run", *flags)
    (record,) = helpers.records()
    client, (logged,) = helpers.mlflow_runs()
    robust = record["correct"]["worst"]
    assert record["curve"]["audited"] == {"0.04": [robust, robust]}
    assert "Accuracy (%) against eps" in result.out
    for name in ("table", "markdown", "latex", "html"):
        text = cli("report", "--format", name).out
        assert "Median radius" in text
        assert f"audited only at 0.04 ({robust} of the {robust} images kept)" in text
    history = client.get_metric_history(logged.info.run_id, "curve/accuracy")
    logged_accuracies = [metric.value for metric in sorted(history, key=lambda metric: metric.step)]
    assert logged_accuracies == pytest.approx([100 * count / 30 for count in record["curve"]["correct"]])
    assert {"curve.pdf", "curve.png"} <= {artifact.path for artifact in client.list_artifacts(logged.info.run_id)}


def test_radii_without_a_curve_are_refused(toy):
    run(*toy, "--n", 5, "--attacks", "none", "--no-timing")
    assert "--curve" in refusal("report", "--format", "radii")


def test_an_attack_that_beats_the_search_goes_on_at_other_eps_on_a_gpu(toy, gpu, monkeypatch):
    monkeypatch.setattr("attacks.search.radius.RadiusSearch.run", lambda search: search.images)
    helpers.on_gpu(*toy, *QUICK, "--n", 20, "--eps", 0.05, "--attacks", "fast", "--no-audit", "--no-evidence")
    exact = exact_radii(models.linear()[1], IMAGES[:20], LABELS[:20], "Linf")
    inside = exact < 0.049
    # With no stored example to shrink, only runs at other eps can come so near.
    assert inside.sum() > 5
    assert np.median(radii()[inside] / exact[inside]) < 1.05
