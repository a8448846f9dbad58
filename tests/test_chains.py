"""`LABEL=A@key=1+2+B`: how it is read, and what a chain computes."""

import shutil
from pathlib import Path

import pytest
import torch

from bench.errors import InputError
from bench.experiment import grammar
from tests import helpers, models
from tests.helpers import PLUGINS, cli, refusal, run

OWN = """
from dataclasses import dataclass
import torch
from torch import nn

@dataclass
class Tagged:
    tag: str = ""
    size: float = 1
    on: bool = False

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return model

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


def read(*texts):
    for name in ("own.py", "a+b/lr=1.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(OWN)
    return grammar.defenses(texts, Path.cwd())


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("rfi-opt@grid=1+36", {"rfi-opt@grid=1+36": 0}),
        ("logit-scale@scale=1e+3", {"logit-scale@scale=1e+3": 0}),
        ("logit-scale@scale=+3", {"logit-scale@scale=+3": 0}),
        ("own.py:Tagged@tag=1+2", {"own.py:Tagged@tag=1+2": 0}),
        ("own.py:Tagged@tag=a+rfi", {"own.py:Tagged@tag=a+rfi": 0}),
        ("a+b/lr=1.py:Tagged", {"a+b/lr=1.py:Tagged": 0}),
        ("RFI@k=10+20 + 10", {"rfi@k=10": 0, "rfi@k=20": 0}),
        ("logit-scale@scale=1e+3+.5+1/2", {f"logit-scale@scale={each}": 0 for each in ("1e+3", ".5", "1/2")}),
        ("antiadv@k=1+2@alpha=1+2", {f"antiadv@k={k}@alpha={alpha}": 0 for k in (1, 2) for alpha in (1, 2)}),
        ("JPEG + rfi", {"jpeg+rfi": 2}),
        ("jpeg@quality=5+9+rfi-opt@grid=1+36", {f"jpeg@quality={each}+rfi-opt@grid=1+36": 2 for each in (5, 9)}),
        ("rfi-opt@grid=1+36+jpeg+jpeg", {"rfi-opt@grid=1+36+jpeg+jpeg": 3}),
        ("logit-scale@scale=1e+3+rfi", {"logit-scale@scale=1e+3+rfi": 2}),
        ("jpeg+a+b/lr=1.py:Tagged@size=2+tte", {"jpeg+a+b/lr=1.py:Tagged@size=2+tte": 3}),
        ("own.py:Tagged@tag=a+rfi@k=2", {"own.py:Tagged@tag=a+rfi@k=2": 2}),
        ("jpeg+defenses.rfi:Rfi", {"jpeg+defenses.rfi:Rfi": 2}),
    ],
)
def test_one_grammar_reads_tuples_lists_and_chains(text, rows):
    named = read(text)
    assert {each.label: len(each.parts) for each in named} == rows
    assert {each.title for each in named} == {None}


def test_a_label_names_each_row_that_its_text_makes():
    named = read("none", "Ours = a+b/lr=1.py:Tagged", "Plain=none", "K=jpeg+rfi@k=1+2", "50% & more=tte")
    assert [each.title for each in named] == ["Plain", "Ours", "K@k=1", "K@k=2", "50% & more"]
    assert named[1].label == "a+b/lr=1.py:Tagged"


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["jpeg+rfii"], "Did you mean rfi"),
        (["jpeg+"], "must be followed"),
        (["rfi@k=1+2.5"], "k can't be '2.5'"),
        (["own.py:Tagged@on=0+1"], "on can't be"),
        (["jpeg+missing.py:Mine"], "No such file"),
        (["=rfi"], "LABEL=NAME"),
        (["A=rfi", "A=tte"], "Two defences would be called 'A'"),
        (["tte", "tte=rfi"], "Two defences"),
        (["A=rfi", "B=rfi"], "two labels"),
        (["+".join(["tte"] * 9)], "limit is 8"),
        ([f"antiadv@k={'+'.join(map(str, range(40)))}@alpha={'+'.join(map(str, range(40)))}"], "limit is 1,000"),
    ],
)
def test_what_cant_be_read_is_refused_with_the_cause(texts, message):
    with pytest.raises(InputError, match=message):
        read(*texts)


def test_the_input_meets_the_first_defence_first(toy):
    read()
    rows = run(
        *toy, "--n", 40, "--attacks", "none", "--defenses", "own.py:Dim+bit-depth@bits=4,bit-depth@bits=4+own.py:Dim"
    )
    images, table = models.toy_data(1200)[0][:40], helpers.samples()
    expected = [
        models.linear()(x).argmax(1).tolist() for x in ((images * 7.5).round() / 15, (images * 15).round() / 30)
    ]
    assert [table.prediction.tolist()[start : start + 40] for start in (40, 80)] == expected
    assert expected[0] != expected[1]
    assert rows["Dim"]["params"] == {"bit-depth.bits": 4}


def test_each_part_is_fitted_on_what_lies_inside_it_in_any_process(toy):
    read()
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
    flags = [*toy, "--n", 10, "--attacks", "transfer", "--defenses"]
    assert "bpda" in run(*flags, "tte@pad=1+plugins.py:HiddenShiftWithSurrogate")["HiddenShiftWithSurrogate"]["correct"]
    assert "used more than once" in refusal("run", *flags, "rfi+antiadv")
    read()
    run(*flags, "own.py:Dim+rfi")
    Path("own.py").write_text(OWN.replace("images / 2", "images / 1.5"))
    assert "code changed" in cli("run", *flags, "own.py:Dim+rfi", "--no-tracking").err
    Path("toy/train.npz").unlink()
    assert "No training split" in refusal("run", *flags, "jpeg+rfi")


def test_hooks_reach_the_layers_behind_another_defence(toy):
    flags = [*toy, "--models", f"{helpers.MODELS}:convolutional", "--n", 40, "--attacks", "none", "--defenses"]
    run(*flags, "dent@rate=0.3,dent@rate=0.3+rfi@k=64")
    base, alone, chained = torch.tensor(helpers.samples().prediction).split(40)
    assert (alone == chained).sum() >= 38 > (alone == base).sum()
