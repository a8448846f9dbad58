from pathlib import Path

import numpy as np
import pytest

from tests import helpers, models
from tests.helpers import IMAGES, LABELS, MODELS, ROOT, cli, provably_robust, run

THREATS = {"Linf": 0.025, "L2": 0.12, "L1": 0.2}


@pytest.mark.parametrize(("audit", "verdict"), [("--audit", "better"), ("--no-audit", "unverified")])
def test_the_images_kept_under_all_norms_match_the_closed_form_and_get_a_verdict(toy, audit, verdict):
    Path("suite.toml").write_text("".join(f'[[threats]]\nnorm = "{n}"\neps = {e}\n' for n, e in THREATS.items()))
    flags = "--models", f"{MODELS}:fragile", "--data", toy[3], "--n", 40, "--attacks", "fast", "--no-timing", audit
    run("--suite", "suite.toml", *flags, "--defenses", f"{ROOT}/tests/certifying.py:Exact@factor=0")
    for record in helpers.records():
        layer = (models.fragile() if record["defense"] == "none" else models.linear())[1]
        kept = np.all([provably_robust(layer, IMAGES[:40], LABELS[:40], *threat) for threat in THREATS.items()], 0)
        assert record["figures"]["all_norms"]["value"] == pytest.approx(100 * kept.mean())
    assert record["figures"]["all_norms"]["comparison"]["verdict"] == verdict
    assert f"{verdict} (+" in cli("report", "--format", "markdown").out


def test_each_class_has_its_counts_and_the_worst_is_named(toy):
    Path(toy[3]).rename("cifar10")
    record = run(*toy, "--data", "cifar10", "--n", 200, "--attacks", "pgd", "--no-timing")["none"]
    kept = np.bincount(LABELS, helpers.robust())
    assert [each["correct"]["worst"] for each in record["per_class"]] == kept.tolist()
    names = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
    assert record["worst_class"]["name"] == names[np.argmin(kept / np.bincount(LABELS))]
    assert f"<b>{record['worst_class']['name']}</b>" in cli("report", "--format", "html").out
