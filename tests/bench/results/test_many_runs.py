"""One table from a folder of runs, and how a report grows with its rows."""

import json
import re
from pathlib import Path

import pytest

from bench.store.cell_folder import CellFolder
from tests import helpers
from tests.helpers import cli, refusal, run

pytestmark = pytest.mark.usefixtures("no_forecast")
QUICK = ["--n", 40, "--attacks", "pgd@steps=5", "--no-audit", "--defenses"]


def everything(*flags):
    return json.loads(cli("report", "--all", "--format", "json", *flags).out)


def test_runs_that_can_be_compared_become_one_table(toy):
    run(*toy, *QUICK, "Ours=rfi@k=1")
    run(*toy, *QUICK, "antiadv", "--seed", "0,1")
    both = run(*toy, *QUICK, "rfi@k=1,antiadv", out="together")
    rows = everything("--baseline", "antiadv")
    assert [(row["label"], row["seed"]) for row in rows] == [
        ("none", 0),
        ("none", 1),
        ("Ours", 0),
        ("antiadv", 0),
        ("antiadv", 1),
    ]
    gap = both["rfi@k=1"]["correct"]["worst"] - both["antiadv"]["correct"]["worst"]
    assert rows[2]["comparison"]["change"] == gap / 40 != 0
    assert "Seeds 0: Ours." in cli("report", "--all").out

    first, second = re.findall(r"^  (\w{24})  .*defences (.*?);", cli("list", "experiments").out, re.MULTILINE)
    assert first[1] == "none, Ours"
    assert second[1] == "none, antiadv"
    assert "Ours" in cli("report", "--experiment", first[0][:8]).out
    assert "Ours" not in cli("report").out
    assert cli("verify", "--all").status == 0
    assert cli("report", "--all", "--format", "html").status == 0
    assert "No experiment begins" in refusal("report", "--experiment", "xyz")
    assert "contradict" in refusal("report", "--all", "--experiment", first[0])


@pytest.mark.parametrize(
    ("other", "told_apart_by"),
    [
        (["--n", 41], "n = 41"),
        (["--eps", 0.02], "Linf 0.02"),
        (["--attacks", "pgd@steps=1"], "attacks pgd@steps=1"),
        (["--split", "val"], "validation split"),
        (["--precision", "bf16"], "precision bf16"),
        ("weights", ", model "),
        ("data", ", data "),
    ],
)
def test_rows_that_cant_be_compared_are_never_paired(toy, other, told_apart_by):
    Path("net.py").write_text("from tests.models import linear as net")
    flags = [*toy, "--models", "net.py:net", *QUICK]
    run(*flags, "rfi@k=1")
    if other == "weights":
        Path("net.py").write_text("from tests.models import fragile as net")
    if other == "data":
        Path("toy").rename("old")
        helpers.write_toy_data(Path("toy"), n=100)
    run(*flags, "antiadv", *(other if isinstance(other, list) else []))
    rows = everything("--baseline", "rfi@k=1")
    assert [(row["defense"], bool(row["comparison"])) for row in rows] == [
        ("none", True),
        ("rfi@k=1", False),
        ("none", False),
        ("antiadv", False),
    ]
    table = cli("report", "--all", "--baseline", "rfi@k=1").out
    assert told_apart_by in table
    assert "lack a rfi@k=1" in table


def size(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


@pytest.mark.slow
def test_reading_and_storing_grow_with_the_number_of_eps_and_not_its_square(toy, monkeypatch):
    reads = []
    read = CellFolder.read
    monkeypatch.setattr(CellFolder, "read", lambda *arguments: reads.append(1) or read(*arguments))
    costs = []
    for count in (4, 40):
        flags = [*toy, "--n", 4, "--no-audit", "--eps", ",".join(str((each + 1) / 1000) for each in range(count))]
        for attack in ("pgd@steps=1", "pgd@steps=2"):  # the second counts the first one's examples
            run(*flags, "--attacks", attack, out=str(count))
        reads.clear()
        assert cli("report", "--out", count).status == 0
        costs.append((len(reads), size(f"{count}/experiments")))
    assert max(large / small for small, large in zip(*costs, strict=True)) <= 10
