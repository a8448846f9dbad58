import numpy as np
import pytest

from tests import helpers, models
from tests.helpers import IMAGES, LABELS, MODELS, ROOT, cli, run

CERTIFYING = ROOT / "tests/certifying.py"
QUICK = "--models", f"{MODELS}:fragile", "--n", 100, "--attacks", "pgd", "--no-timing", "--no-audit"


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.03)])
def test_an_exact_certificate_meets_the_attacks_bound_in_its_own_norm(toy, norm, eps):
    rows = run(*toy, *QUICK, "--norm", norm, "--eps", eps, "--defenses", f"{CERTIFYING}:Exact")
    exact = helpers.provably_robust(models.linear()[1], IMAGES[:100], LABELS[:100], "Linf", eps).sum()
    assert rows["none"]["certified"] is None
    assert rows["Exact"]["certified"] == exact
    if norm == "Linf":
        assert rows["Exact"]["correct"]["worst"] == exact
        assert rows["Exact"]["verdict"] == "proven"
    else:
        assert rows["Exact"]["correct"]["worst"] > exact
        assert rows["Exact"]["verdict"] == "no evidence"


def test_a_gain_that_only_the_attacks_show_is_not_proven(toy):
    row = run(*toy, *QUICK, "--defenses", f"{CERTIFYING}:Exact@factor=0.3")["Exact@factor=0.3"]
    assert row["certified"] == 0
    assert row["verdict"] == "unverified"


def test_one_image_too_many_refutes_a_certificate_that_admits_no_error(toy):
    row = run(*toy, *QUICK, "--defenses", f"{CERTIFYING}:Exact@factor=1.1", status=1)["Exact@factor=1.1"]
    assert row["certified"] is None
    assert row["verdict"] == "unverified"
    assert "false-certificate" in row["flags"]
    assert "The proof is wrong" in cli("report").out


def test_smoothing_shows_its_level_and_one_that_claims_twice_its_radius_is_caught(toy):
    defenses = ",".join(f"{name}@sigma=0.015@draws=30@samples=2000" for name in ("smoothing", f"{CERTIFYING}:Boastful"))
    flags = *toy, "--n", 60, "--attacks", "transfer", "--no-timing", "--no-audit", "--norm", "L2", "--eps", 0.07
    weak = np.load(f"{toy[3]}/test.npz")
    np.savez(f"{toy[3]}/test.npz", images=0.5 + 0.4 * (weak["images"] - 0.5), labels=weak["labels"])
    run(*flags, "--defenses", defenses, status=1)
    _, honest, boastful, *_ = helpers.records()
    assert not honest["failed"]
    assert honest["certified_confidence"] == 0.999
    assert honest["figures"]["certified"]["suffix"] == " at 99.9%"
    assert honest["certified"] <= honest["correct"]["worst"]
    assert "false-certificate" in boastful["flags"]
