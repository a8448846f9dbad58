import csv
import io
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from reports.render import formats
from tests import helpers
from tests.helpers import MODELS, PLUGINS, cli, refusal, run
from tests.reports.sample import NASTY, nasty_rows, synthetic_table3

pytestmark = pytest.mark.usefixtures("no_forecast", "short_search", "no_plots")
UNAUDITED = ["--n", 40, "--attacks", "pgd", "--no-audit", "--defenses"]


def test_tables_for_people_show_what_ran_or_what_was_asked_for(toy):
    run(*toy, "--models", f"Net_1={MODELS}:linear", *UNAUDITED, f"Ours σ={PLUGINS}:Detach,random-subspace@k=1")  # noqa: RUF001
    for format in ("table", "markdown", "latex", "html"):
        text = cli("report", "--format", format).out.partition("Provenance")[0]
        assert "PGD" in text
        assert "AutoAttack" not in text
        assert "Ours" in text
        assert "Detach" not in text
        assert "Net_1" in text.replace("\\_", "_")
    assert "autoattack" in cli("report", "--format", "csv").out
    row = helpers.records()[1]
    assert row["label"] == "Ours σ"  # noqa: RUF001
    assert row["defense"] == f"{PLUGINS}:Detach"
    assert row["model"] == "models.py:linear"

    latex = cli("report", "--format", "latex", "--columns", "Worst case, clean,overhead").out
    assert "Defence & Worst case & Clean & Overhead \\\\" in latex
    none, ours, control = (line.split(" & ") for line in latex.splitlines() if "x \\\\" in line)
    assert [r"\textbf" in line[2] for line in (none, ours, control)] == [True, True, False]
    assert ours[0].startswith(r"Ours $\sigma$\textsuperscript{1")
    assert r"\textsuperscript{1}no-gradients: " in latex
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
    assert row["passes"]["apgd-ce"]["forward"] > row["passes"]["apgd-ce"]["backward"] > 0
    assert min(row["seconds"]["fit"], row["seconds"]["apgd-ce"], row["latency_ms"], row["overhead"]) > 0
    assert list(helpers.samples()) == ["dataset", "model", "defense", "eps", "attack", "index", "label", "prediction"]
    assert helpers.verdicts("apgd-ce", "rfi").sum() == row["correct"]["apgd-ce"]
    sheet = list(csv.DictReader(io.StringIO(cli("report", "--format", "csv").out)))[1]
    assert float(sheet["apgd-ce"]) == 100 * row["correct"]["apgd-ce"] / 30
    assert sheet["autoattack"] == ""


def test_names_stay_text_in_markdown_and_csv():
    tokens = MarkdownIt("commonmark").enable("table").parse(formats.markdown(nasty_rows()))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text"}
    assert ["".join(child.content for child in children) for children in cells].count(NASTY) == 4
    for text in (formats.spreadsheet(nasty_rows()), formats.samples(nasty_rows())):
        values = [value for line in csv.reader(io.StringIO(text)) for value in line]
        assert f"'{NASTY}" in values
        assert not any(value.startswith("=") for value in values)


@pytest.mark.parametrize("rows", [synthetic_table3, nasty_rows])
def test_the_latex_compiles(rows):
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    Path("table.tex").write_text(formats.latex(rows()))
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    result = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, input="")
    assert result.returncode == 0, result.stdout
