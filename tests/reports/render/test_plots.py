import itertools
import os
import re
import subprocess
import sys

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from reports.render import plots
from reports.render.plots import labels
from tests import helpers
from tests.reports.figures import legend_of, saved_figures, texts_of
from tests.reports.sample import GRID, analysed, drawn_result, grid_results, synthetic_table3, table3_result


def draw_defenses(*names):
    return plots.draw_all(analysed(*(table3_result(defense=name) for name in ("none", *names))))


def test_the_legend_names_every_row_and_no_two_alike():
    with saved_figures() as figures:
        draw_defenses("_mine", "jpeg+defences.py:Smooth@sigma=2", "x" * 80 + "0123456789")
    names = [label.replace("\n", "") for label in legend_of(figures[0])]
    assert names == ["none", "_mine", "jpeg+defences.py:Smooth (sigma=2)", "x" * 80 + "0123456789"]


def figures_by_name(results):
    """The figure of each plot, for results that have so few panels that each plot is one figure."""
    with saved_figures() as figures:
        names = [plot.name for plot in plots.draw_all(results)]
    return dict(zip(names, figures, strict=True))


def test_the_new_plots_show_each_rows_accuracies_and_the_tradeoff_its_interval_and_batch():
    results = grid_results(models=["model"])
    figures = figures_by_name(results)
    percents = {
        result.setup.defense: [100 * result.accuracy.counts[column] / 60 for column in ("clean", "worst")]
        for result in results
    }

    (axes,) = figures["clean-robust"].axes
    assert [line.get_xydata()[0].tolist() for line in axes.get_legend_handles_labels()[0]] == list(percents.values())

    by_sigma, by_drop = figures["param-sweep"].axes
    assert [by_sigma.get_xlabel(), by_drop.get_xlabel()] == ["sigma", "drop"]
    (line,) = [line for line in by_sigma.lines if line.get_label().strip() == "Ours (drop=0.2)"]
    assert line.get_xydata().tolist() == [[0.05, percents[GRID[1]][1]], [0.1, percents[GRID[3]][1]]]

    (axes,) = figures["tradeoff"].axes
    assert axes.get_xlabel() == "Overhead, batch 256"
    assert pytest.approx([2.7, 3.3]) in [list(line.get_xdata()) for line in axes.lines]


@pytest.mark.parametrize(
    ("values", "ticks", "scale"),
    [
        (["8/255", "2/255", "0.02"], ["2/255", "0.02", "8/255"], "linear"),
        (["1", "1e+3", "30"], ["1", "30", "1e+3"], "log"),
        (["median", "inf", "1/0"], ["median", "inf", "1/0"], "linear"),
    ],
)
def test_any_kind_of_value_can_be_swept(values, ticks, scale):
    results = grid_results(models=["model"], defenses=[f"Ours@x={value}" for value in values], overhead=None)
    (axes,) = figures_by_name(results)["param-sweep"].axes
    assert [axes.xaxis.get_major_formatter()(tick, place) for place, tick in enumerate(axes.get_xticks())] == ticks
    assert axes.get_xscale() == scale


def test_only_a_model_that_was_timed_has_a_panel_against_overhead():
    untimed = drawn_result("none", "untimed")
    assert "tradeoff" not in figures_by_name(analysed(untimed))
    figure = figures_by_name(analysed(untimed, drawn_result("none", "timed", overhead=1)))["tradeoff"]
    assert len(figure.axes) == 1
    assert figure.get_suptitle().startswith("timed")


def crowded_results():
    """Long names, many close values of a long-named parameter and of eps, and many attacks."""
    models = ["Rebuffi2021Fixing_70_16_cutmix_extra", "W" * 70, "plain"]
    values = [0.001, 0.0011, 0.0012, 0.005, 0.0051, 0.01]
    defenses = ["none", *(f"my_defences.py:{'Long' * 9}@the_strength_of_the_smoothing={value}" for value in values)]
    defenses += [f"Other@mode={mode}" for mode in ("nearest_neighbour_resampling", "bilinear", "bicubic")]
    results = [drawn_result(defense, model, overhead=1.01) for model in models for defense in defenses]
    results += [drawn_result("none", "plain", eps=f"{eps}/255", radius=eps / 255) for eps in (1, 2, 3)]
    for result in results:
        stages = result.accuracy.stages["pgd"]
        stages |= {f"my_attacks.py:TheAttack{number}": stages["pgd"] for number in range(6)}
        result.accuracy.approaches["pgd"] = dict.fromkeys(stages)
    return analysed(*results)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make_results", [grid_results, synthetic_table3, crowded_results])
def test_no_label_is_small_cut_off_or_over_another(make_results):
    with saved_figures() as figures:
        plots.draw_all(make_results())
    assert len(figures) >= 4
    for figure in figures:
        texts = texts_of(figure)
        for text in texts:
            assert text.points >= 8
            assert figure.bbox.contains(*text.box.min), text
            assert figure.bbox.contains(*text.box.max), text
            assert not any(text.box.overlaps(axes.bbox) for axes in figure.axes), text
        assert [pair for pair in itertools.combinations(texts, 2) if pair[0].box.overlaps(pair[1].box)] == []


def test_every_stage_keeps_its_name_however_long():
    result = drawn_result("none")
    names = [f"my_attacks.py:TheAttack{number}" for number in range(12)]
    result.accuracy.stages["pgd"] = dict.fromkeys(names, result.accuracy.stages["pgd"]["pgd"])
    result.accuracy.approaches["pgd"] = dict.fromkeys(names)
    drawn = texts_of(figures_by_name(analysed(result))["stages"])
    assert set(names) <= {text.words.replace("\n", "") for text in drawn}


def test_a_name_is_broken_between_its_words():
    assert labels.wrap("Engstrom2019Robustness", inches=1.3) == "Engstrom2019\nRobustness"


@pytest.mark.slow
def test_another_process_makes_the_same_files():
    program = (
        "import hashlib; from reports.render import page; from tests.reports.sample import grid_results\n"
        "for name, content in page.report_files(grid_results(), {}).items():\n"
        "    print(name, hashlib.sha256(content).hexdigest())"
    )
    listings = []
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(helpers.ROOT)}
        listings.append(subprocess.check_output([sys.executable, "-c", program], env=environment, text=True))
    assert "param-sweep.pdf" in listings[0]
    assert listings[0] == listings[1]


@pytest.mark.parametrize(("attacks", "is_drawn"), [("pgd", True), ("fast", False)])
def test_the_eps_plot_joins_only_points_that_faced_the_same_attacks(attacks, is_drawn):
    results = analysed(table3_result(attacks="pgd"), table3_result(attacks=attacks, eps="4/255", radius=4 / 255))
    drawn = [plot.name for plot in plots.draw_all(results)]
    assert ("eps-sweep" in drawn) == is_drawn


def write_font(path, letters):
    """Writes a font called Triangles that has these letters and no others."""
    names = [".notdef", "triangle"]
    pen = TTGlyphPen(None)
    builder = FontBuilder(1000, isTTF=True)
    pen.moveTo((0, 0))
    pen.lineTo((500, 700))
    pen.lineTo((900, 0))
    pen.closePath()
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap(dict.fromkeys(map(ord, letters), "triangle"))
    builder.setupGlyf(dict.fromkeys(names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular", "psName": "Triangles"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.mark.filterwarnings("error")
def test_a_label_takes_any_installed_font_and_one_line_names_what_none_has(tmp_path, monkeypatch, capsys):
    write_font(tmp_path / "font.ttf", "防御")
    (tmp_path / "broken.ttf").write_text("no font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(file) for file in tmp_path.glob("*.ttf")])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))
    first_plot, *_ = draw_defenses("防御 한")
    assert b"Triangles" in first_plot.pdf
    assert re.fullmatch(r"Warning: no installed font has 한, .*fonts-noto-cjk.*\n", capsys.readouterr().err)
