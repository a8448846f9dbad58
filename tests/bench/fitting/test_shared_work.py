from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from bench.fitting import shared_work
from defenses import rfi
from tests import helpers, models
from tests.helpers import refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast")


def test_features_and_their_spectrum_are_computed_once(toy, monkeypatch):
    calls = []
    spectrum = rfi.accumulated_spectrum
    monkeypatch.setattr(rfi, "accumulated_spectrum", lambda features: calls.append(1) or spectrum(features))
    rows = run(*toy, "--n", 20, "--attacks", "none", "--defenses", "rfi,rfi@k=1,rfi-classwise")
    assert rows["rfi"]["params"] == {"k": 10}
    assert rows["rfi@k=1"]["params"] == {"k": 1}
    assert calls == [1]
    assert len([file for file in helpers.written() if "fitted" in file.parts]) == 4 + 1


def test_features_in_parts_give_the_same_fit_and_a_subset_another(toy, monkeypatch):
    images, labels = models.toy_data(2500, seed=1)
    np.savez("toy/train.npz", images=images, labels=labels)
    flags = [*toy, "--n", 20, "--attacks", "none", "--defenses", "rfi@k=1,rfi-opt@grid=1@holdout=5"]

    def weights(out, *more):
        run(*flags, *more, out=out)
        states = map(load_file, Path(out).glob("fitted/*"))
        return sorted(state["eigenvalues"].sum().item() for state in states if "weight" in state)

    whole = weights("whole")
    monkeypatch.setattr(shared_work, "FEATURES_AT_ONCE", 1)
    assert weights("parts") == pytest.approx(whole, rel=1e-12)
    assert len(list(Path("parts/fitted").iterdir())) == len(list(Path("whole/fitted").iterdir())) + 2
    assert weights("whole-again", "--train-n", 100) != pytest.approx(whole, rel=1e-6)
    assert "has 2,500 images" in refusal("run", *flags, "--train-n", 2501)
