import csv
import io
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from reports.render.latex import to_latex
from reports.render.markdown import to_markdown
from reports.render.spreadsheet import to_csv, to_samples
from tests import helpers
from tests.helpers import MODELS, PLUGINS, cli, refusal, run
from tests.reports.sample import NASTY, nasty_results, synthetic_table3

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search", "no_plots")
UNAUDITED = ["--n", 40, "--attacks", "pgd", "--no-audit", "--defenses"]


def test_tables_for_people_show_what_ran_or_what_was_asked_for(toy):
    run(*toy, "--models", f"Net_1={MODELS}:linear", *UNAUDITED, f"Ours σ={PLUGINS}:Detach,random-subspace@k=1")  # noqa: RUF001
    # The label and the attack that ran are shown, and not the source or the paper's other attacks.
    for format in ("table", "markdown", "latex", "html"):
        text, _, _ = cli("report", "--format", format).out.partition("Provenance")
        assert "PGD" in text
        assert "AutoAttack" not in text
        assert "Ours" in text
        assert "Detach" not in text
        assert "Net_1" in text.replace("\\_", "_")
    assert "autoattack" in cli("report", "--format", "csv").out

    _, row, _ = helpers.records()
    assert row["label"] == "Ours σ"  # noqa: RUF001
    assert row["defense"] == f"{PLUGINS}:Detach"
    assert row["model"] == "models.py:linear"

    latex = cli("report", "--format", "latex", "--columns", "Worst case, clean,overhead").out
    assert "Defence & Worst case & Clean & Overhead \\\\" in latex
    none, ours, control = (line.split(" & ") for line in latex.splitlines() if r"$\times$" in line)
    clean_is_bold = [r"\textbf" in clean for _name, _worst, clean, _overhead in (none, ours, control)]
    assert clean_is_bold == [True, True, False]
    assert ours[0].startswith(r"Ours $\sigma$\textsuperscript{a")
    assert r"\textsuperscript{a}no-gradients: " in latex

    sheet = pd.read_csv(io.StringIO(cli("report", "--format", "csv", "--columns", "worst").out))
    assert "worst" in sheet
    assert "clean" not in sheet
    assert "flags" in sheet

    assert "Did you mean worst" in refusal("report", "--columns", "wurst")
    assert "every column" in refusal("report", "--columns", "worst", "--format", "json")


def test_json_and_samples_keep_their_contract(toy):
    row = run(*toy, "--n", 30, "--attacks", "apgd-ce", "--defenses", "RFI", "--no-audit")["rfi"]
    expected = {
        "dataset": "toy",
        "model": "models.py:linear",
        "params": {"k": 10},
        "norm": "Linf",
        "eps": "0.03",
        "n": 30,
    }
    assert row.items() >= expected.items()
    assert list(row["correct"]) == ["clean", "apgd-ce", "worst"]
    passes = row["passes"]["apgd-ce"]
    assert passes["forward"] > passes["backward"] > 0
    assert row["seconds"]["fit"] > 0
    assert row["seconds"]["apgd-ce"] > 0
    assert row["latency_ms"] > 0
    assert row["overhead"] > 0
    header = ",".join(helpers.samples(without=()))
    assert header == "dataset,model,defense,eps,attack,index,label,prediction,broken_by,distance,margin"
    assert helpers.verdicts("apgd-ce", "rfi").sum() == row["correct"]["apgd-ce"]
    _, sheet = csv.DictReader(io.StringIO(cli("report", "--format", "csv").out))
    assert float(sheet["apgd-ce"]) == 100 * row["correct"]["apgd-ce"] / 30
    assert sheet["autoattack"] == ""


def test_names_stay_text_in_markdown():
    tokens = MarkdownIt("commonmark").enable("table").parse(to_markdown(nasty_results()))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in cells]
    assert texts.count(NASTY) == 4


@pytest.mark.parametrize("to_text", [to_csv, to_samples])
def test_no_name_becomes_a_formula_in_csv(to_text):
    values = [value for line in csv.reader(io.StringIO(to_text(nasty_results()))) for value in line]
    assert f"'{NASTY}" in values
    assert not any(value.startswith("=") for value in values)


@pytest.mark.parametrize("make_results", [synthetic_table3, nasty_results])
def test_the_latex_compiles(make_results):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    Path("table.tex").write_text(to_latex(make_results()))
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stdout
