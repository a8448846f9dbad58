from functools import partialmethod
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.torch import load_file

from bench.fitting.shared_work import SharedWork
from defenses import rfi
from tests import helpers, models
from tests.helpers import refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast")


def test_features_and_their_spectrum_are_computed_once(toy, monkeypatch):
    spectrum = Mock(wraps=rfi.accumulated_spectrum)
    monkeypatch.setattr(rfi, "accumulated_spectrum", spectrum)
    rows = run(*toy, "--n", 20, "--attacks", "none", "--defenses", "rfi,rfi@k=1,rfi-classwise")
    assert rows["rfi"]["params"] == {"k": 10}
    assert rows["rfi@k=1"]["params"] == {"k": 1}
    assert spectrum.call_count == 1
    states = [file for file in helpers.written() if "fitted" in file.parts]
    assert len(states) == len(rows) + 1  # one for each row, and the features


def test_features_in_parts_give_the_same_fit_and_a_subset_another(toy, monkeypatch):
    images, labels = models.toy_data(2500, seed=1)
    np.savez("toy/train.npz", images=images, labels=labels)
    flags = [*toy, "--n", 20, "--attacks", "none", "--defenses", "rfi@k=1,rfi-opt@grid=1@holdout=5"]

    def eigenvalue_sums(out, *more):
        run(*flags, *more, out=out)
        states = map(load_file, Path(out).glob("fitted/*"))
        return sorted(state["eigenvalues"].sum().item() for state in states if "weight" in state)

    whole = eigenvalue_sums("whole")
    monkeypatch.setattr(SharedWork, "feature_batches", partialmethod(SharedWork.feature_batches, values_at_once=1))
    assert eigenvalue_sums("parts") == pytest.approx(whole, rel=1e-12)
    # The smallest part has 1,024 images, so the features take three files in place of one.
    assert len(list(Path("parts/fitted").iterdir())) == len(list(Path("whole/fitted").iterdir())) + 2
    assert eigenvalue_sums("whole-again", "--train-n", 100) != pytest.approx(whole, rel=1e-6)
    assert "has 2,500 images" in refusal("run", *flags, "--train-n", 2501)
