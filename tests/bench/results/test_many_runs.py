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


def json_of_whole_folder(*flags):
    return json.loads(cli("report", "--all", "--format", "json", *flags).out)


def test_runs_that_can_be_compared_become_one_table(toy):
    run(*toy, *QUICK, "Ours=rfi@k=1")
    run(*toy, *QUICK, "antiadv", "--seed", "0,1")
    together = run(*toy, *QUICK, "rfi@k=1,antiadv", out="together")
    rows = json_of_whole_folder("--baseline", "antiadv")
    assert [(row["label"], row["seed"]) for row in rows] == [
        ("none", 0),
        ("none", 1),
        ("Ours", 0),
        ("antiadv", 0),
        ("antiadv", 1),
    ]
    (ours,) = [row for row in rows if row["label"] == "Ours"]
    gap = together["rfi@k=1"]["correct"]["worst"] - together["antiadv"]["correct"]["worst"]
    assert gap != 0
    assert ours["comparison"]["change"] == gap / 40
    assert "Seeds 0: Ours." in cli("report", "--all").out

    listed = re.findall(r"^  (\w{24})  .*defences (.*?);", cli("list", "experiments").out, re.MULTILINE)
    (first_id, first_defenses), (_, second_defenses) = listed
    assert first_defenses == "none, Ours"
    assert second_defenses == "none, antiadv"
    assert "Ours" in cli("report", "--experiment", first_id[:8]).out
    assert "Ours" not in cli("report").out
    assert cli("verify", "--all").status == 0
    assert cli("report", "--all", "--format", "html").status == 0
    assert "No experiment begins" in refusal("report", "--experiment", "xyz")
    assert "contradict" in refusal("report", "--all", "--experiment", first_id)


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
    rows = json_of_whole_folder("--baseline", "rfi@k=1")
    assert [(row["defense"], bool(row["comparison"])) for row in rows] == [
        ("none", True),
        ("rfi@k=1", False),
        ("none", False),
        ("antiadv", False),
    ]
    table = cli("report", "--all", "--baseline", "rfi@k=1").out
    assert told_apart_by in table
    assert "lack a rfi@k=1" in table


def bytes_in(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


@pytest.mark.slow
def test_reading_and_storing_grow_with_the_number_of_eps_and_not_its_square(toy, monkeypatch):
    reads = []
    read = CellFolder.read

    def counted_read(*arguments):
        reads.append(arguments)
        return read(*arguments)

    def costs_with(eps_count):
        """How many cells a report reads, and the bytes of the plans, in a folder with so many values of eps."""
        out = str(eps_count)
        eps_values = ",".join(str(step / 1000) for step in range(1, eps_count + 1))
        for attack in ("pgd@steps=1", "pgd@steps=2"):  # the second counts the first one's examples
            run(*toy, "--n", 4, "--no-audit", "--eps", eps_values, "--attacks", attack, out=out)
        reads.clear()
        assert cli("report", "--out", out).status == 0
        return len(reads), bytes_in(f"{out}/experiments")

    monkeypatch.setattr(CellFolder, "read", counted_read)
    few_reads, few_bytes = costs_with(4)
    many_reads, many_bytes = costs_with(40)
    assert many_reads <= 10 * few_reads
    assert many_bytes <= 10 * few_bytes
