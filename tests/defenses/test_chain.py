"""What a chain of defences computes."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import fresh_process, helpers, models
from tests.helpers import PLUGINS, cli, refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
OWN_PLUGINS = """
from torch import nn

class Halve(nn.Module):
    def forward(self, images):
        return images / 2

class Dim:
    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return nn.Sequential(Halve(), model)

class Mean:
    def fit(self, model, train):
        self.mean = train.features.mean()
        return {"feature": self.mean}

    def wrap(self, model, state):
        assert self.mean == state["feature"]
        return model
"""


@pytest.fixture(autouse=True)
def _own_plugins():
    Path("own.py").write_text(OWN_PLUGINS)


def test_the_input_meets_the_first_defence_first(toy):
    defenses = "own.py:Dim+bit-depth@bits=4,bit-depth@bits=4+own.py:Dim"
    rows = run(*toy, "--n", 40, "--attacks", "none", "--defenses", defenses)
    images, _ = models.toy_data(1200)
    images = images[:40]
    halved_first = models.linear()((images * 7.5).round() / 15).argmax(1)
    rounded_first = models.linear()((images * 15).round() / 30).argmax(1)
    _, first_row, second_row = torch.tensor(helpers.samples().prediction).split(40)
    assert not halved_first.equal(rounded_first)
    assert first_row.equal(halved_first)
    assert second_row.equal(rounded_first)
    assert rows["Dim"]["params"] == {"bit-depth.bits": 4}


def test_each_part_is_fitted_on_what_lies_inside_it_in_any_process(toy, monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda _: fresh_process.prepared())
    defenses = "own.py:Mean+own.py:Dim,own.py:Dim+own.py:Mean"
    flags = ["--n", 10, "--attacks", "pgd@steps=1", "--no-audit", "--no-tracking", "--workers", 2]
    assert cli("run", *toy, *flags, "--defenses", defenses).status == 0
    training_images, _ = models.toy_data(300, seed=1)
    mean = float(training_images.mean())
    assert [row["fitted"]["Mean.feature"] for row in helpers.records()[1:]] == pytest.approx([mean / 2, mean])


def test_a_part_that_changes_nothing_leaves_the_others_result(toy):
    defenses = "rfi@k=1,none+rfi@k=1,rfi@k=1+none,rfi@k=36+rfi@k=1"
    rows = run(*toy, "--n", 60, "--attacks", "fast", "--no-audit", "--defenses", defenses)
    undefended, rfi_alone, *chains = (row["correct"] for row in rows.values())
    assert rfi_alone != undefended
    assert chains == [rfi_alone] * 3
    assert rows["none+rfi@k=1"]["params"] == {"rfi.k": 1}
    assert rows["rfi@k=36+rfi@k=1"]["fitted"]["rfi#2.rank"] == rows["rfi@k=1"]["fitted"]["rank"]
    assert cli("verify").status == 0


def test_a_chain_declares_what_its_parts_do_and_follows_an_edit(toy):
    shutil.copy(PLUGINS, "plugins.py")
    flags = [*toy, "--n", 10, "--attacks", "transfer", "--no-tracking", "--defenses"]
    rows = run(*flags, "tte@pad=1+plugins.py:HiddenShiftWithSurrogate")
    assert "bpda" in rows["HiddenShiftWithSurrogate"]["correct"]
    assert "used more than once" in refusal("run", *flags, "rfi+antiadv")
    run(*flags, "own.py:Dim+rfi")
    Path("own.py").write_text(OWN_PLUGINS.replace("images / 2", "images / 1.5"))
    assert "code changed" in cli("run", *flags, "own.py:Dim+rfi").err
    Path("toy/train.npz").unlink()
    assert "No training split" in refusal("run", *flags, "jpeg+rfi")


def test_hooks_reach_the_layers_behind_another_defence(toy):
    flags = [*toy, "--models", f"{helpers.MODELS}:convolutional", "--n", 40, "--attacks", "none", "--defenses"]
    run(*flags, "dent@rate=0.3,dent@rate=0.3+rfi@k=64")
    base, alone, chained = torch.tensor(helpers.samples().prediction).split(40)
    assert (alone == chained).sum() >= 38
    assert (alone == base).sum() < 38
