import csv
import io
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

from reports.analysis import published, summary
from reports.render import formats, page
from reports.rows import Row
from tests import helpers
from tests.browser import open_page
from tests.helpers import cli, run

NASTY = "=a_b & 5% <i>'x'</i> \"y\" | *z* $1^2$ #{~}\\ [t](u)"


def synthetic_table3():
    """Forty rows of the right shape, drawn at random around the published figures."""
    generator, rows = np.random.default_rng(0), []
    for entry in csv.DictReader((helpers.ROOT / "reports/analysis/table3.csv").read_text().splitlines()):
        name, n = (entry["dataset"], entry["model"], entry["defense"]), 10_000
        ease = np.linspace(0, 100, n) + generator.normal(0, 1, n)
        wrong = {
            column: (ease > figure).astype(int) for column, figure in published.lookup(*name, "Linf", 8 / 255).items()
        }
        latency = {
            "batch": 256,
            "median_ms": 0.2,
            "iqr_ms": 0.01,
            "overhead": {"antiadv": 5, "sodef": 1.3}.get(name[2], 1),
        }
        rows.append(
            Row(
                *("/".join(name), *name, "Linf", "8/255", 8 / 255, n, 10),
                from_zoo=True,
                params={"k": 10},
                labels=np.zeros(n, int),
                predictions=wrong,
                stages={column: {column: predictions == 0} for column, predictions in wrong.items()},
                flags=["misleading-gradients"] * (name[2] == "antiadv"),
                timing={"single": latency, "batched": latency, "peak_memory_mb": 900, "hardware": "synthetic data"},
            )
        )
    return rows


def nasty_rows():
    base, defended = (replace(row, model=NASTY) for row in synthetic_table3()[:2])
    return [base, replace(defended, defense=NASTY, failed={NASTY: NASTY})]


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
    assert (float(sheet["apgd-ce"]), sheet["autoattack"]) == (100 * row["correct"]["apgd-ce"] / 30, "")


def test_a_published_figure_belongs_to_the_zoos_model_at_the_papers_eps():
    base = synthetic_table3()[0]
    rows = [base, replace(base, eps="0.031", radius=0.031), replace(base, eps="other", from_zoo=False)]
    assert [record["published"] is not None for record in summary.summarise(rows)] == [True, False, False]
    assert summary.summarise([base])[0]["flags"] == []
    base.predictions["clean"][:400] = 1
    assert summary.summarise([base])[0]["flags"] == ["far-from-published"]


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


@pytest.mark.parametrize(("rows", "plots"), [(synthetic_table3, 3), (nasty_rows, 2)])
def test_the_page_needs_no_network_and_raises_no_error(rows, plots):
    rows = rows()
    file = Path("report.html").absolute()
    file.write_bytes(page.bundle(rows, {NASTY: NASTY})["report.html"])
    with open_page(file.as_uri()) as (shown, errors, requests):
        assert shown.locator("table").first.locator("tbody tr:has(td)").count() == len(rows)
        assert shown.locator(".plot img").count() >= plots
        assert shown.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert shown.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert NASTY in shown.inner_text("body")
        assert (errors, [url for url in requests if not url.startswith("data:")]) == ([], [file.as_uri()])


def test_sweeps_are_plotted_only_where_they_were_run(toy):
    run(*toy, "--n", 40, "--attacks", "pgd", "--defenses", "rfi@k=1,rfi@k=5", "--eps", "0.01,0.03")
    html = cli("report", "--format", "html").out
    plots = {"tradeoff", "stages", "eps-sweep", "k-sweep", "spectrum"}
    assert {file.stem for file in Path("results/report").glob("*.pdf")} == plots
    assert (html.count('class="plot"'), html.count('alt="adversarial image"')) == (5, 8)
    run(*toy, "--n", 40, "--attacks", "pgd")
    cli("report", "--format", "html")
    assert {file.stem for file in Path("results/report").glob("*.png")} == {"tradeoff", "stages"}
