"""Tables and plots go into a paper as they are."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from reports.render.latex import to_latex
from tests.helpers import MODELS, cli, run
from tests.reports.sample import GRID, analysed, drawn_result, grid_results, synthetic_table3

ARTICLE = r"""\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}
\begin{document}
\begin{table}\caption{The grid.}\input{results/report/table}\end{table}
\begin{figure}\includegraphics{results/report/param-sweep}\caption{The parameters.}\end{figure}
\begin{figure}\includegraphics{results/report/clean-robust}\caption{The price.}\end{figure}
Text.
\end{document}
"""
OURS = """def shrink(images, sigma=0.0, drop=0.0):
    return 0.5 + (1 - drop) * (images - 0.5) + sigma * images.roll(1, -1) - sigma / 2
"""


def output_of(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    result = subprocess.run([program, *arguments], capture_output=True, text=True, errors="replace", input="")
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def article(toy, no_forecast):
    """What pdflatex says as it sets a run's table and two of its plots in two columns, as paper.pdf."""
    Path("ours.py").write_text(OURS)
    models = f"Robust={MODELS}:linear,Plain={MODELS}:fragile"
    defenses = "Ours=ours.py:shrink@sigma=0.05+0.1@drop=0.1+0.2"
    flags = ["--n", 60, "--attacks", "pgd@steps=2", "--no-audit", "--no-timing"]
    run(*toy, *flags, "--models", models, "--defenses", defenses)
    assert cli("report", "--format", "html", "--columns", "clean,worst").status == 0
    Path("paper.tex").write_text(ARTICLE)
    return output_of("pdflatex", "-halt-on-error", "paper.tex")


def lines_of(latex):
    """The cells of each line of a table, without their bold type."""
    plain = re.sub(r"\\textbf\{(.*?)\}", r"\1", latex)
    return [line.removesuffix(r" \\").split(" & ") for line in plain.splitlines() if " & " in line]


def notes_of(latex):
    return latex.partition(r"\raggedright")[2]


@pytest.mark.slow
def test_a_grid_on_two_models_fits_a_two_column_article_with_no_edit(article):
    assert "Float too large" not in article
    assert "Overfull" not in article
    models, titles, *rows = lines_of(Path("results/report/table.tex").read_text())
    assert models[3:] == [r"\multicolumn{2}{c}{Robust}", r"\multicolumn{2}{c}{Plain}"]
    assert titles == ["Defence", "sigma", "drop", "Clean", "Worst case", "Clean", "Worst case"]
    assert [row[1:3] for row in rows] == [["", ""], ["0.05", "0.1"], ["0.05", "0.2"], ["0.1", "0.1"], ["0.1", "0.2"]]
    for plot in Path("results/report").glob("*.pdf"):
        assert b"/Type3" not in plot.read_bytes()
        assert b"/FontFile2" in plot.read_bytes()  # an embedded TrueType font
    # Without graphicx the table can't shrink, so this shows that it fits in a font of 7 points or more.
    Path("bare.tex").write_text(re.sub(r",graphicx|\\includegraphics\{.*?\}", "", ARTICLE))
    assert "Overfull" not in output_of("pdflatex", "-halt-on-error", "bare.tex")


@pytest.mark.slow
def test_the_articles_fonts_are_all_embedded_and_none_is_type_3(article):
    _titles, _rule, *fonts = output_of("pdffonts", "paper.pdf").splitlines()
    assert sum("TrueType" in font for font in fonts) == 2
    assert not any("Type 3" in font for font in fonts)
    assert {font.split()[-5] for font in fonts} == {"yes"}  # the column "emb"


def test_each_figure_stands_under_its_own_model_and_a_missing_row_is_marked():
    results = [drawn_result(name, "A") for name in ("none", *GRID)]
    results += [drawn_result(name, "B") for name in ("none", *reversed(GRID[1:]))]
    _, _, *rows = lines_of(to_latex(analysed(*results), ["clean"]))
    clean = {(each.setup.model, each.setup.defense): f"{each.correct['clean'].mean():.0%}"[:-1] for each in results}
    assert [row[3:] for row in rows] == [[clean["A", name], clean.get(("B", name), "--")] for name in ("none", *GRID)]


def test_a_flag_that_only_one_model_raised_is_marked_on_its_figure():
    results = grid_results(defenses=["none", "Ours"])
    results[1].flags = ["randomized"]
    results[3].flags = ["no-gradients", "randomized"]
    *_, (name, *figures) = lines_of(to_latex(results, ["clean", "worst"]))
    assert name == r"Ours\textsuperscript{b}"
    assert [figure.startswith(r"\textsuperscript{a}") for figure in figures] == [False, False, False, True]


def test_models_that_would_make_the_table_illegible_stand_below_each_other():
    latex = to_latex(grid_results())
    assert r"\cmidrule" not in latex
    assert re.findall(r"\\itshape (\w+)", latex) == ["Robust", "Plain"]
    assert to_latex(synthetic_table3(), ["clean", "autoattack"]).count(r"\cmidrule") == 8


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["rfi@k=5"], [["Defence"], ["rfi (k=5)"]]),
        (["rfi", "rfi@k=5"], [["Defence", "k"], ["rfi", "10"], ["rfi", "5"]]),
        (["a@q=1+b@k=3", "a@q=2+b@k=3"], [["Defence", "q"], ["a+b (k=3)", "1"], ["a+b (k=3)", "2"]]),
        (["a@s=1e+3", "a@s=-1", "a@s=x+y"], [["Defence", "s"], ["a", "1e+3"], ["a", "$-$1"], ["a", "x+y"]]),
        (["a@k=1+a@k=2", "a@k=1+a@k=3"], [["Defence"], ["a@k=1+a@k=2"], ["a@k=1+a@k=3"]]),
    ],
)
def test_only_the_parameters_that_differ_get_columns(names, expected):
    results = analysed(*(drawn_result(name, params={"k": 10, "s": "x+y"}) for name in names))
    assert [cells[:-1] for cells in lines_of(to_latex(results, ["clean"]))] == expected


@pytest.mark.parametrize(("n", "seeds", "decimals"), [(60, [0], 0), (60, [0, 1], 1), (1000, [0], 1), (1001, [0], 2)])
def test_the_decimals_suit_the_number_of_images(n, seeds, decimals):
    results = grid_results(models=["model"], defenses=["none", "Ours"], seeds=seeds, n=n)
    *_, (_, *cells) = lines_of(to_latex(results, ["worst", "change"]))
    assert {len(digits) for digits in re.findall(r"\d+\.?(\d*)", " ".join(cells))} == {decimals}


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("clean", []),
        ("worst", ["Worst case:", "Failed:"]),
        ("overhead", ["Timed on", "in batches of 256, with 95"]),
        ("change", ["minus that of the undefended model", "Failed:"]),
        ("verdict", ["McNemar", "Failed:"]),
    ],
)
def test_the_notes_are_those_on_the_columns_shown(column, expected):
    results = grid_results()
    results[-1].failed["square"] = "it broke"
    topics = [
        "Worst case:",
        "Timed on",
        "in batches of 256, with 95",
        "minus that of the undefended model",
        "McNemar",
        "Failed:",
    ]
    assert [topic for topic in topics if topic in notes_of(to_latex(results, [column]))] == expected
    assert all(topic in notes_of(to_latex(results)) for topic in topics)


@pytest.mark.parametrize("columns", [None, ["clean", "ms", "overhead"]])
def test_a_table_without_timings_says_nothing_of_time(columns):
    latex = to_latex(grid_results(overhead=None), columns)
    assert "& Clean" in latex
    assert not re.search("Overhead|Wall-clock|Time", latex)


def test_the_note_on_the_worst_case_lists_the_attacks_that_the_run_added(toy, no_plots):
    run(*toy, "--n", 20, "--attacks", "pgd", "--defenses", "bit-depth", "--no-timing", "--audit-all")
    table = cli("report", "--format", "latex", "--columns", "clean,worst").out
    assert "that the row faced (PGD, Transfer, BPDA, further adaptive attacks)" in table
