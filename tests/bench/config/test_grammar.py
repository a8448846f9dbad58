"""How `LABEL=A@key=1+2+B` is read."""

from pathlib import Path

import pytest

from bench.config import grammar
from bench.errors import InputError

OWN_DEFENSE = """
from dataclasses import dataclass

@dataclass
class Tagged:
    tag: str = ""
    size: float = 1
    on: bool = False

    def fit(self, model, train):
        return {}

    def wrap(self, model, state):
        return model
"""


def read(*texts):
    """The rows that the texts name, beside two files of a user's defence: one has `+` and `=` in its path."""
    for name in ("own.py", "a+b/lr=1.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(OWN_DEFENSE)
    return grammar.defenses(texts, Path.cwd())


@pytest.mark.parametrize(
    ("text", "chain_length_by_label"),
    [
        ("rfi-opt@grid=1+36", {"rfi-opt@grid=1+36": 0}),
        ("logit-scale@scale=1e+3", {"logit-scale@scale=1e+3": 0}),
        ("logit-scale@scale=+3", {"logit-scale@scale=+3": 0}),
        ("own.py:Tagged@tag=1+2", {"own.py:Tagged@tag=1+2": 0}),
        ("own.py:Tagged@tag=a+rfi", {"own.py:Tagged@tag=a+rfi": 0}),
        ("a+b/lr=1.py:Tagged", {"a+b/lr=1.py:Tagged": 0}),
        ("RFI@k=10+20 + 10", {"rfi@k=10": 0, "rfi@k=20": 0}),
        ("logit-scale@scale=1e+3+.5+1/2", {f"logit-scale@scale={scale}": 0 for scale in ("1e+3", ".5", "1/2")}),
        ("antiadv@k=1+2@alpha=1+2", {f"antiadv@k={k}@alpha={alpha}": 0 for k in (1, 2) for alpha in (1, 2)}),
        ("JPEG + rfi", {"jpeg+rfi": 2}),
        ("jpeg@quality=5+9+rfi-opt@grid=1+36", {f"jpeg@quality={q}+rfi-opt@grid=1+36": 2 for q in (5, 9)}),
        ("rfi-opt@grid=1+36+jpeg+jpeg", {"rfi-opt@grid=1+36+jpeg+jpeg": 3}),
        ("logit-scale@scale=1e+3+rfi", {"logit-scale@scale=1e+3+rfi": 2}),
        ("jpeg+a+b/lr=1.py:Tagged@size=2+tte", {"jpeg+a+b/lr=1.py:Tagged@size=2+tte": 3}),
        ("own.py:Tagged@tag=a+rfi@k=2", {"own.py:Tagged@tag=a+rfi@k=2": 2}),
        ("jpeg+defenses.rfi:Rfi", {"jpeg+defenses.rfi:Rfi": 2}),
    ],
)
def test_one_grammar_reads_tuples_lists_and_chains(text, chain_length_by_label):
    """A defence that is no chain has no parts."""
    rows = read(text)
    assert {row.label: len(row.parts) for row in rows} == chain_length_by_label
    assert all(row.title is None for row in rows)


def test_a_label_names_each_row_that_its_text_makes():
    rows = read("none", "Ours = a+b/lr=1.py:Tagged", "Plain=none", "K=jpeg+rfi@k=1+2", "50% & more=tte")
    assert [row.title for row in rows] == ["Plain", "Ours", "K@k=1", "K@k=2", "50% & more"]
    assert rows[1].label == "a+b/lr=1.py:Tagged"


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
