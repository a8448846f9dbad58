"""One table from a folder of runs, and how a report grows with its rows."""

import io
import json
import re
from pathlib import Path

import pandas as pd
import pytest

from bench.store.cell_folder import CellFolder
from tests import helpers
from tests.helpers import MODELS, PLUGINS, cli, mlflow_runs, refusal, run

QUICK = ["--n", 40, "--attacks", "pgd", "--no-audit", "--defenses"]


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
    assert (first[1], second[1]) == ("none, Ours", "none, antiadv")
    assert "Ours" in cli("report", "--experiment", first[0][:8]).out
    assert "Ours" not in cli("report").out
    assert cli("verify", "--all").status == cli("report", "--all", "--format", "html").status == 0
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


def test_tables_for_people_show_what_ran_or_what_was_asked_for(toy):
    run(*toy, "--models", f"Net_1={MODELS}:linear", *QUICK, f"Ours σ={PLUGINS}:Detach,random-subspace@k=1")  # noqa: RUF001
    for format in ("table", "markdown", "latex", "html"):
        text = cli("report", "--format", format).out.partition("Provenance")[0]
        assert ("PGD" in text, "AutoAttack" in text, "Ours" in text, "Detach" in text) == (True, False, True, False)
        assert "Net_1" in text.replace("\\_", "_")
    assert "autoattack" in cli("report", "--format", "csv").out
    row = helpers.records()[1]
    assert (row["label"], row["defense"], row["model"]) == ("Ours σ", f"{PLUGINS}:Detach", "models.py:linear")  # noqa: RUF001

    latex = cli("report", "--format", "latex", "--columns", "Worst case, clean,overhead").out
    assert "Defence & Worst case & Clean & Overhead \\\\" in latex
    none, ours, control = (line.split(" & ") for line in latex.splitlines() if "x \\\\" in line)
    assert [r"\textbf" in line[2] for line in (none, ours, control)] == [True, True, False]
    assert ours[0].startswith(r"Ours $\sigma$\textsuperscript{1")
    assert r"\textsuperscript{1}no-gradients: " in latex
    sheet = pd.read_csv(io.StringIO(cli("report", "--format", "csv", "--columns", "worst").out))
    assert ("worst" in sheet, "clean" in sheet, "flags" in sheet) == (True, False, True)
    assert "Did you mean worst" in refusal("report", "--columns", "wurst")
    assert "every column" in refusal("report", "--columns", "worst", "--format", "json")


def size(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*") if file.is_file())


def test_reading_and_storing_grow_with_the_number_of_eps_and_not_its_square(toy, monkeypatch):
    reads, read = [], CellFolder.read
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


@pytest.mark.slow
def test_mlflow_runs_have_labels_and_one_colour_per_defence_and_share_one_report(toy):
    flags = ["run", *toy, "--models", f"Net={MODELS}:linear", "--seed", "0,1", *QUICK]
    assert cli(*flags, "Draft=rfi@k=1").status == cli(*flags, "antiadv,Ours=rfi@k=1").status == 0
    client, runs = mlflow_runs()
    colours = {run.info.run_name: run.data.tags["mlflow.runColor"] for run in runs}
    assert sorted(colours) == [f"Net / {name}, seed {seed}" for name in ("Ours", "antiadv", "none") for seed in (0, 1)]
    assert (
        len({(name.partition(",")[0], colour) for name, colour in colours.items()}) == len(set(colours.values())) == 3
    )
    assert all("report.html" in {file.path for file in client.list_artifacts(run.info.run_id)} for run in runs)
    assert len(list(Path("results/mlflow-artifacts").rglob("report.html"))) == 2  # one for each command
