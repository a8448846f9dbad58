"""What a chain of defences computes."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import fresh_process, helpers, models
from tests.helpers import PLUGINS, cli, refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search")
OWN = """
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
    Path("own.py").write_text(OWN)


def test_the_input_meets_the_first_defence_first(toy):
    rows = run(
        *toy, "--n", 40, "--attacks", "none", "--defenses", "own.py:Dim+bit-depth@bits=4,bit-depth@bits=4+own.py:Dim"
    )
    images = models.toy_data(1200)[0][:40]
    table = helpers.samples()
    expected = [
        models.linear()(x).argmax(1).tolist() for x in ((images * 7.5).round() / 15, (images * 15).round() / 30)
    ]
    assert [table.prediction.tolist()[start : start + 40] for start in (40, 80)] == expected
    assert expected[0] != expected[1]
    assert rows["Dim"]["params"] == {"bit-depth.bits": 4}


def test_each_part_is_fitted_on_what_lies_inside_it_in_any_process(toy, monkeypatch):
    monkeypatch.setattr("multiprocessing.get_context", lambda _: fresh_process.prepared())
    defenses = "own.py:Mean+own.py:Dim,own.py:Dim+own.py:Mean"
    flags = ["--n", 10, "--attacks", "pgd@steps=1", "--no-audit", "--no-tracking", "--workers", 2]
    assert cli("run", *toy, *flags, "--defenses", defenses).status == 0
    mean = float(models.toy_data(300, seed=1)[0].mean())
    assert [row["fitted"]["Mean.feature"] for row in helpers.records()[1:]] == pytest.approx([mean / 2, mean])


def test_a_part_that_changes_nothing_leaves_the_others_result(toy):
    defenses = "rfi@k=1,none+rfi@k=1,rfi@k=1+none,rfi@k=36+rfi@k=1"
    rows = run(*toy, "--n", 60, "--attacks", "fast", "--no-audit", "--defenses", defenses)
    base, *chains = (row["correct"] for row in rows.values())
    assert all(each == chains[0] != base for each in chains)
    assert rows["none+rfi@k=1"]["params"] == {"rfi.k": 1}
    assert rows["rfi@k=36+rfi@k=1"]["fitted"]["rfi#2.rank"] == rows["rfi@k=1"]["fitted"]["rank"]
    assert cli("verify").status == 0


def test_a_chain_declares_what_its_parts_do_and_follows_an_edit(toy):
    shutil.copy(PLUGINS, "plugins.py")
    flags = [*toy, "--n", 10, "--attacks", "transfer", "--no-tracking", "--defenses"]
    assert "bpda" in run(*flags, "tte@pad=1+plugins.py:HiddenShiftWithSurrogate")["HiddenShiftWithSurrogate"]["correct"]
    assert "used more than once" in refusal("run", *flags, "rfi+antiadv")
    run(*flags, "own.py:Dim+rfi")
    Path("own.py").write_text(OWN.replace("images / 2", "images / 1.5"))
    assert "code changed" in cli("run", *flags, "own.py:Dim+rfi").err
    Path("toy/train.npz").unlink()
    assert "No training split" in refusal("run", *flags, "jpeg+rfi")


def test_hooks_reach_the_layers_behind_another_defence(toy):
    flags = [*toy, "--models", f"{helpers.MODELS}:convolutional", "--n", 40, "--attacks", "none", "--defenses"]
    run(*flags, "dent@rate=0.3,dent@rate=0.3+rfi@k=64")
    base, alone, chained = torch.tensor(helpers.samples().prediction).split(40)
    assert (alone == chained).sum() >= 38 > (alone == base).sum()
